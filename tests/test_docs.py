import re
from pathlib import Path

from docs.generate import generated

ROOT = Path(__file__).parent.parent


def test_the_generated_files_are_up_to_date():
    assert [path.name for path, text in generated().items() if path.read_text(encoding="utf-8") != text] == []


def test_every_relative_link_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    ]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
