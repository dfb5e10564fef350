"""What a request asks its output to look like, as one grammar in llguidance's form.

`builder` joins the pieces into a draft without looking into them. `screen` turns a draft into the grammar that workers
get, or refuses it.
"""
