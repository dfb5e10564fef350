"""Everything that is text or belongs to a client. Imports no torch."""
