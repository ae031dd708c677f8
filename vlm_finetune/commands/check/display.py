"""Formats the statistics of `check` as lines of text, and prints sample rows on the terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from vlm_finetune.commands.check.samples import Sample
from vlm_finetune.models.devices import USABLE_SHARE
from vlm_finetune.utils.cache import is_worth_filling
from vlm_finetune.utils.terminal import console, counted, say, visible


def statistics_facts(statistics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each line of the "Check" table, from what `gather_statistics` returned."""
    train, fast, store = statistics["train"], statistics["fast_path"], statistics["feature_store"]
    yield "Tokens", f"{_spread(train['tokens'])} ({train['longest_row']})"
    yield "Supervised", f"{_spread(train['supervised_tokens'])}; {train['supervised_tokens']['total']:,} in all rows"
    duplicates = train["duplicates"]
    examples = [f", such as {row['location']}, which repeats {row['repeats']}" for row in duplicates["examples"][:1]]
    yield "Duplicates", counted(duplicates["rows"], "row") + "".join(examples)
    if fast["on"]:
        counts = {"tokens": fast["tokens"], "image encodings": fast["image_encodings"]}
        savings = [
            f"{count['fast']:,} {name} in place of {count['stock']:,}"
            for name, count in counts.items()
            if count["stock"]
        ]
        yield "Fast path", f"saves about {fast['saved_share']:.0%} of the arithmetic: {', '.join(savings)}"
    for reason in dict.fromkeys(fast["off"].values()):
        yield "Off", f"{', '.join(part for part, why in fast['off'].items() if why == reason)}: {reason}"
    if "vision_cache" in fast["on"]:
        yield "Features", store_in_words(store)
    yield from _memory_facts(statistics["least_memory_bytes"], statistics["memory_bytes"]["total"])
    if fit := statistics["gpu_fit"]:
        yield from _fit_facts(fit, statistics["least_memory_bytes"]["total"])


def store_in_words(store: dict[str, int]) -> str:
    """Return the size of the features that a run would store, and say so if they do not fit into the cache."""
    size = f"about {decimal(store['bytes'])} on disk for {counted(store['images'], 'image')}"
    if not is_worth_filling(store["cap_bytes"], store["bytes"]):
        return f"not stored, since {size} is far over the cap of {decimal(store['cap_bytes'])} (fast.cache_gb)"
    if store["bytes"] > store["cap_bytes"]:
        return f"{size}, over the cap of {decimal(store['cap_bytes'])} (fast.cache_gb)"
    return size


def _memory_facts(least: dict[str, int], most: int) -> Iterator[tuple[str, str]]:
    """Yield the lines about memory.

    `least` is the estimate with the smallest passes and full checkpointing. `most` is the estimate without those.
    """
    parts = ", ".join(f"{name.replace('_', ' ')} {decimal(size)}" for name, size in least.items() if name != "total")
    yield "Memory", f"needs about {decimal(least['total'])} a device: {parts}"
    if decimal(most) != decimal(least["total"]):
        yield "", f"That is the least. With room for larger passes and less recomputing, it takes {decimal(most)}."
    yield "", f"Keep {1 - USABLE_SHARE:.0%} of the device free. On a GPU the error of this estimate is unmeasured."


def _fit_facts(fit: dict[str, Any], need: int) -> Iterator[tuple[str, str]]:
    """Yield the lines about --gpu-memory: whether the run fits, and which flags would make it fit."""
    room = f"{decimal(fit['usable_bytes'])} that can be used of {decimal(fit['gpu_bytes'])}"
    yield "Fits", f"yes: {decimal(need)} of the {room}" if fit["fits"] else f"no: {decimal(need)} is over the {room}"
    if fit["checkpointed_layers"]:
        yield "", f"The run will checkpoint about {counted(fit['checkpointed_layers'], 'layer')}."
    for number, option in enumerate(fit["options"]):
        yield "Or" if number else "Would fit", _option(option)
    if closest := fit["closest"]:
        nearest = f" The closest is {_option(closest)}." if closest["flags"] else ""
        yield "", f"No flags make it fit: choose a larger GPU, a smaller --model or shorter rows.{nearest}"


def _option(option: dict[str, Any]) -> str:
    """Return one set of flags that saves memory, with the memory that it needs and its effect on the loss."""
    harms = "; ".join(option["harms"]) or "the loss stays the same"
    return f"{', '.join(option['flags'])}: {decimal(option['least_bytes'])} ({harms})"


def show_samples(samples: Iterable[Sample]) -> None:
    """Print rows as the model sees them, with the supervised tokens highlighted."""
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
                text.append(f"[{piece.label}: {counted(piece.tokens, 'token')}]", "cyan")
            elif piece.kind == "context":
                text.append(visible(piece.text))
            else:
                text.append(visible(piece.text) if in_colour else f"[[{visible(piece.text)}]]", "black on green")
        text.rstrip()
        console.print(text, soft_wrap=True)


def describe(sample: Sample) -> str:
    """Return a sample's number of tokens and of supervised tokens, in words."""
    cut = ", truncated" if sample.is_truncated else ""
    return f"{counted(sample.tokens(), 'token')}, {sample.tokens('supervised'):,} supervised{cut}"


def _spread(values: dict[str, int]) -> str:
    """Return the percentiles of some counts in words."""
    names = {"min": "least", "p50": "median", "p90": "90%", "p99": "99%", "max": "most"}
    return ", ".join(f"{name} {values[key]:,}" for key, name in names.items())
