"""Writes docs/settings.md from the declared settings: `python -m tests.support.settings_page`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from vlm_finetune import Settings

PAGE = Path(__file__).parents[2] / "docs/settings.md"
HEAD = """# Settings

Set any of these with `--set PATH=VALUE` or in a [recipe](recipes.md). `python -m tests.support.settings_page` writes
this page from the code.

| Path | Flag | Default | Meaning |
| --- | --- | --- | --- |
"""


def render():
    def line(declared):
        flag = f"`{declared.about.flag}`" if declared.about.flag else ""
        default = "" if declared.default is None else f"`{json.dumps(declared.default).strip(chr(34))}`"
        meaning = declared.about.help.replace("*", r"\*")
        if get_origin(declared.annotation) is Literal:
            meaning += ". One of " + ", ".join(f"`{choice}`" for choice in get_args(declared.annotation))
        return f"| `{declared.path}` | {flag} | {default} | {meaning} |\n"

    return HEAD + "".join(map(line, Settings.all_declared()))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
