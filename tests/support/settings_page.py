"""Writes docs/settings.md from the declared settings: `python -m tests.support.settings_page`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from vlm_finetune import Settings

PAGE = Path(__file__).parents[2] / "docs/settings.md"
HEAD = """# Settings

Set any of these with `--set PATH=VALUE` or in a [recipe](training.md#recipes).
`python -m tests.support.settings_page` writes this page from the code.

"Affects" names the saved work that another value makes invalid:

- **index**: the rows are scanned again. `--resume` is refused if they come out differently.
- **resume**: `--resume` is refused. So it is for any other argument of `peft.LoraConfig` under `lora`.
- **predictions**: `predict` refuses to continue an output file.
- **inputs**: it picks the model or the rows, which all three compare by content.

In a saved run, a relative path starts from the folder that the run was trained in.

| Path | Flag | Default | Affects | Meaning |
| --- | --- | --- | --- | --- |
"""


def render():
    def line(declared):
        flag = f"`{declared.about.flag}`" if declared.about.flag else ""
        default = "" if declared.default is None else f"`{json.dumps(declared.default).strip(chr(34))}`"
        meaning = declared.about.help.replace("*", r"\*")
        if get_origin(declared.annotation) is Literal:
            meaning += ". One of " + ", ".join(f"`{choice}`" for choice in get_args(declared.annotation))
        affects = ", ".join(each.name.lower() for each in declared.about.affects)
        meaning += ". A path" * declared.about.is_path
        return f"| `{declared.path}` | {flag} | {default} | {affects} | {meaning} |\n"

    return HEAD + "".join(map(line, Settings.all_declared()))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
