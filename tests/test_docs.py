import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src/ekiden"
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose(page))
    }


def test_the_generated_tables_are_current():
    script = runpy.run_path(str(ROOT / "scripts/write_docs.py"))
    pages = [path.read_text() for path in script["PAGES"]]
    assert all(f"<!-- table: {name} -->\n|" in "".join(pages) for name in script["TABLES"])
    assert list(map(script["with_current_tables"], pages)) == pages, "run `python scripts/write_docs.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    folders = "benchmarks|scripts|tests|cli|core|flight|front|tools|worker"
    for path in re.findall(rf"(?<![\w/])((?:{folders})/[\w/]*(?:\.py)?)", page.read_text()):
        assert (ROOT / path).exists() or (SOURCE / path).exists(), path


def test_the_architecture_names_every_folder():
    inits = [init for folder in ("", "core", "front", "worker") for init in (SOURCE / folder).glob("*/__init__.py")]
    text = (ROOT / "docs/architecture.md").read_text()
    assert inits and not [init for init in inits if f"`{init.parent.relative_to(SOURCE)}/`" not in text]
