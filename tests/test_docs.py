"""The manual's commands and links agree with the product."""

import re
import shlex

import pytest

from tests.support import settings_page
from tests.support.runs import ROOT
from vlm_finetune.commands.cli.main import COMMANDS
from vlm_finetune.commands.cli.parser import Parser
from vlm_finetune.config.recipe import build_settings
from vlm_finetune.config.recipe.resolving import resolve_recipe

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TYPED = [
    command
    for page in PAGES
    for command in re.findall(r"^python -m vlm_finetune\b(.*)$", page.read_text().replace("\\\n", " "), re.MULTILINE)
]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_settings_page_is_current():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.render()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text()


def test_pages_that_the_code_names_exist():
    files = [file for folder in ("vlm_finetune", "benchmarks", "recipes") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("typed", TYPED)
def test_documented_command_has_real_flags_settings_and_recipes(typed):
    words = shlex.split(typed, comments=True)
    name = words.pop(0) if words and words[0] in COMMANDS else "train"
    parser = Parser()
    COMMANDS[name].add_arguments(parser)
    arguments = parser.parse(words)
    if name in ("train", "check"):
        flags = {flag: value for flag, value in vars(arguments).items() if flag.startswith("--") and value is not None}
        # Files that the examples only make up cannot be opened. tests/test_extending.py runs those with code.
        flags = {flag: value for flag, value in flags.items() if flag != "--init-from" and ".py:" not in str(value)}
        overrides = [override for override in arguments.set if ".py:" not in override]
        recipe = None if str(arguments.recipe).endswith(".json") else arguments.recipe
        build_settings(resolve_recipe(recipe, flags, overrides), check_conflicts=False)
