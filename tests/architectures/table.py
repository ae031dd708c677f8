"""The table of architectures in docs/models.md. Those with one outcome share a line."""

import re
from pathlib import Path

from vlm_finetune.engine.fast_path import PARTS
from vlm_finetune.models.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs/models.md"
_TABLE = re.compile(r"^\| Outcome \| `model_type` \|\n(?:\|.*\n)*", re.MULTILINE)
_PART_NAMES = dict(zip(PARTS, ("the vision cache", "packing", "shared prefixes", "sparse logits"), strict=True))
_ORDER = ("Trains, with every", "Trains, with ", "Trains", "Refused", "Not built")
# By a phrase of the message. Another message is given as it is.
_REASONS = {
    "an encoder and a decoder": "it has an encoder and a decoder",
    "does not generate text": "it does not write text token by token",
    "token by token": "it does not write text token by token",
    "names no image token": "its processor has no place for an image in a chat",
    "has no image processor": "its processor has no place for an image in a chat",
    "does not simply put an image": "its processor does more to a chat than expand each image's token",
    "PEFT would not load": "PEFT would not load its adapter back",
    "timm": "it needs timm",
    "scipy": "it needs SciPy",
}


def label(outcome):
    if outcome.verdict != "trains":
        reason = next((short for phrase, short in _REASONS.items() if phrase in outcome.detail), outcome.detail)
        return f"{outcome.verdict.capitalize()}: {reason}"
    if len(outcome.parts) == len(PARTS):
        return "Trains, with every part"
    *first, last = [_PART_NAMES[part] for part in outcome.parts] or ["no part"]
    return f"Trains, with {', '.join(first)}{' and ' * bool(first)}{last}"


def render(labels):
    """`labels` is by model type."""

    def rank(line):
        return next(n for n, start in enumerate(_ORDER) if line.startswith(start)), "no part" in line, -len(line), line

    def names(line):
        own = sorted((name for name in labels if labels[name] == line), key=lambda name: (name not in FAMILIES, name))
        return ", ".join(f"**`{name}`**" if name in FAMILIES else f"`{name}`" for name in own)

    lines = "".join(f"| {line} | {names(line)} |\n" for line in sorted(set(labels.values()), key=rank))
    return "| Outcome | `model_type` |\n| --- | --- |\n" + lines


def read():
    """What `render` was given."""
    cells = (line.split("|") for line in _TABLE.search(PAGE.read_text(encoding="utf-8"))[0].splitlines()[2:])
    return {name: line.strip() for _, line, names, _ in cells for name in re.findall("`(.+?)`", names)}


def write(labels):
    PAGE.write_text(_TABLE.sub(lambda _: render(labels), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
