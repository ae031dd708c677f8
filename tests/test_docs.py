"""The manual's commands and links are held to the product."""

import re
import shlex

import pytest

from tests.support import settings_page
from tests.support.runs import ROOT
from vlm_finetune.cli.main import COMMANDS
from vlm_finetune.cli.parser import Parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TYPED = [
    command
    for page in PAGES
    for command in re.findall(r"^python -m vlm_finetune\b(.*)$", page.read_text().replace("\\\n", " "), re.MULTILINE)
]


def test_settings_page_is_current():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.render()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("typed", TYPED)
def test_documented_command_parses(typed):
    words = shlex.split(typed, comments=True)
    name = words.pop(0) if words and words[0] in COMMANDS else "train"
    parser = Parser()
    COMMANDS[name].add_arguments(parser)
    assert parser.parse_known_args(words)[1] == []
