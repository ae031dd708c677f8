"""The figures in words, and rows on the terminal."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from vlm_finetune.inspection.samples import Sample
from vlm_finetune.terminal import console, counted, say

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def figure_facts(figures: dict[str, Any]) -> Iterator[tuple[str, str]]:
    train, fast, store = figures["train"], figures["fast_path"], figures["feature_store"]
    yield "Tokens", f"{_spread(train['tokens'])} ({train['longest_row']})"
    yield "Supervised", f"{_spread(train['supervised_tokens'])}; {train['supervised_tokens']['total']:,} an epoch"
    duplicates = train["duplicates"]
    examples = [f", such as {each['location']}, which repeats {each['repeats']}" for each in duplicates["examples"][:1]]
    yield "Duplicates", counted(duplicates["rows"], "row") + "".join(examples)
    if both := figures["images_in_both"]:
        overlap = f"{counted(both['images'], 'image')} in both training and validation"
        if both["images"]:
            overlap += (
                f", such as {both['examples'][0]}. This flatters {counted(both['validation_rows'], 'validation row')}."
            )
        yield "Overlap", overlap
    if fast["on"]:
        counts = {"tokens": fast["tokens"], "image encodings": fast["image_encodings"]}
        savings = [
            f"{each['fast']:,} {name} in place of {each['stock']:,}" for name, each in counts.items() if each["stock"]
        ]
        yield "Fast path", f"saves about {fast['saved_share']:.0%} of the arithmetic: {', '.join(savings)}"
    for reason in dict.fromkeys(fast["off"].values()):
        yield "Off", f"{', '.join(part for part, why in fast['off'].items() if why == reason)}: {reason}"
    if "vision_cache" in fast["on"]:
        over = f", over the cap of {decimal(store['cap_bytes'])} (fast.cache_gb)" * (
            store["bytes"] > store["cap_bytes"]
        )
        yield "Features", f"about {decimal(store['bytes'])} on disk for {counted(store['images'], 'image')}{over}"
    memory = dict(figures["memory_bytes"])
    total = decimal(memory.pop("total"))
    parts = ", ".join(f"{name.replace('_', ' ')} {decimal(size)}" for name, size in memory.items())
    yield "Memory", f"about {total} a device: {parts}"
    yield "", "Leave a quarter more: on a CPU this has been a tenth too low, and on a GPU it is unmeasured."


def show_samples(samples: Iterable[Sample]) -> None:
    in_colour = console.is_terminal and not console.no_color and console.color_system is not None
    for number, sample in enumerate(samples):
        if not number:
            say(
                f"\nRows as the model sees them; supervised tokens are {'highlighted' if in_colour else 'in [[ ]]'}",
                "bold",
            )
        say(f"\n{visible(sample.location)}: {describe(sample)}", "dim")
        text = Text()
        for piece in sample.pieces:
            if piece.kind == "image":
                text.append(f"[image: {counted(piece.tokens, 'token')}]", "cyan")
            elif piece.kind == "context":
                text.append(visible(piece.text))
            else:
                text.append(visible(piece.text) if in_colour else f"[[{visible(piece.text)}]]", "black on green")
        text.rstrip()
        console.print(text, soft_wrap=True)


def describe(sample: Sample) -> str:
    cut = ", truncated" * sample.is_truncated
    return f"{counted(sample.tokens(), 'token')}, {sample.tokens('supervised'):,} supervised{cut}"


def visible(text: str) -> str:
    """Control characters as escapes, so that a row can neither hide them nor drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _spread(values: dict[str, int]) -> str:
    names = {"min": "least", "p50": "median", "p90": "90%", "p99": "99%", "max": "most"}
    return ", ".join(f"{name} {values[key]:,}" for key, name in names.items())
