"""The manual names only pages, files and keys that exist. tests/e2e/test_guides.py runs its commands."""

import re

import pytest

from isotrain.configs.keys import keys_of
from isotrain.configs.options.tasks import TASKS
from support import ROOT
from support.guides import PAGES

SECTIONS = "model|data|train|rl|dpo|reward|distill"
each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_files_and_keys_exist(page):
    text = page.read_text()
    for name in re.findall(r"(?<![\w/.])\w+/[\w/]+\.(?:py|yaml)\b", text):
        assert (ROOT / name).exists() or (page.parent / name).exists(), name
    keys = {name for schema in TASKS.values() for name in keys_of(schema)}
    methods = {"model.logprobs", "model.scores", "data.updates", "data.py", "model.NAME", "data.train_size"}
    methods.add("train.py")
    for name in set(re.findall(rf"(?:`|--)((?:{SECTIONS})\.[\w.]*\w)", text)) - methods:
        assert any(key == name or key.startswith(f"{name}.") for key in keys) or ".model_config." in name, name


def test_the_source_points_only_to_pages_that_exist():
    for path in ROOT.glob("[a-z]*/**/*.py"):
        if path.relative_to(ROOT).parts[0] != "build":
            assert all((ROOT / name).exists() for name in re.findall(r"docs/\w+\.md", path.read_text())), path


def test_it_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 18_000
