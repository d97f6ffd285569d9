import re
from pathlib import Path

from scripts.reference import pages

ROOT = Path(__file__).parents[2]


def test_the_generated_pages_are_current():
    assert {path: path.read_text() for path in pages()} == pages()


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
