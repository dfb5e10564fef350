import runpy
from pathlib import Path


def test_the_generated_tables_are_current():
    script = runpy.run_path(str(Path(__file__).parent.parent / "scripts/write_docs.py"))
    pages = [path.read_text() for path in script["PAGES"]]
    assert all(f"<!-- table: {name} -->\n|" in "".join(pages) for name in script["TABLES"])
    assert list(map(script["with_current_tables"], pages)) == pages, "run `python scripts/write_docs.py`"
