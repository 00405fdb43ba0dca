import re
from pathlib import Path

from maxtext.configs.schema import Config
from scripts.key_reference import page

ROOT = Path(__file__).parents[2]


def test_the_key_reference_is_current_and_has_every_key():
    text = (ROOT / "docs/keys.md").read_text(encoding="utf-8")
    assert text == page(), "run: python scripts/key_reference.py > docs/keys.md"
    assert set(re.findall(r"^\| `(\w+)`", text, re.MULTILINE)) == set(Config.model_fields)


def test_the_docs_links_lead_somewhere():
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles], anchor
