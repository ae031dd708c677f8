"""Refuses keys that should change what is trained but are not supported, such as row weights or audio.

Such a key makes a bad row unless the user passes it to --ignore-keys. Dropping it silently would train on wrong data.
"""

import re
from typing import Any

from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.values import text_of, truth_of
from vlm_finetune.data.row import BadRow, Reasoning, Row

LOSS_KEY = re.compile(r"(^|_)(loss|weights?|mask|masked|train|training|trained|trainable|learn|supervised?)(_|$)")
REASONING = (
    *("reasoning_content", "reasoning", "reasoning_trace", "thinking", "think", "thought", "thoughts"),
    *("cot", "chain_of_thought", "complex_cot"),
)
_TOOLS = re.compile(r"(available_)?(tools|functions)|(tool|function)_?calls?")
_MEDIA = re.compile(r"(video|audio)s?")
_MEDIA_FILE = re.compile(r"(video|audio|speech|wav|clip)s?_?(path|file|filename|file_name|name|url)s?|wav|speech")
REJECTED = re.compile(
    r"(rejected|dispreferred|non_preferred)(_(response|answer|output|completion|message|conversation|image|text)s?)?"
    r"|(negative|bad|losing)_(response|answer|output|completion)s?|(response|answer)_rejected"
)
_ROW_WEIGHT = re.compile(r"(\w+_)?loss_(mask|weight|scale)s?|(sample|example)_weight|loss_flag|trainable|train_on\w*")
_GOOD_FLAG = re.compile(r"kto_(tag|label)|(is_)?(desirable|correct|good|accepted|approved|chosen|preferred)|thumbs_up")
_BAD_FLAG = re.compile(r"(is_)?(undesirable|incorrect|bad|wrong)|is_rejected|thumbs_down")
_CONTEXT = ("context", "passage", "hint", "input", "instruction")


def refusal(cause: str, key: str, advice: str = "") -> BadRow:
    """Return a BadRow that gives the cause, any advice, and the --ignore-keys flag that drops the key."""
    start = f"{advice}, or pass" if advice else "Pass"
    return BadRow(f"{cause}. {start} --ignore-keys {key} to go on without it.")


def take_reasoning(cells: Cells) -> list[Reasoning]:
    """Return the reasoning in a record or a turn, as a list of one part or none.

    A value such as `thinking: true` or `thinking: 0` is a switch, and is not reasoning.
    """
    unread = cells.unread()
    names = (name for name in REASONING if isinstance(unread.get(name), str | list) and truth_of(unread[name]) is None)
    name = next(names, None)
    if name is None:
        return []
    value = cells.take(name)
    steps = value if isinstance(value, list) else [value]
    return [Reasoning("\n".join(text_of(step, name) for step in steps), name)]


def refuse_in_turn(cells: Cells) -> None:
    """Raise BadRow if tools, tool calls, a video or audio are left unread in a record, a turn or a part."""
    for name in cells.unread():
        if _TOOLS.fullmatch(name):
            advice = "Give tools in a column of the row, and calls in an answer"
            raise refusal(f"it has {name} where they have no meaning", name, advice)
        if _MEDIA.fullmatch(name):
            raise _unread_medium(name)


def _unread_medium(name: str) -> BadRow:
    """Return the error for a video or audio key that was not read."""
    if name.startswith(("video", "clip")):
        return refusal(
            f"it has {name}, which was not read", name, "Give the row a video column, or the turn a video part"
        )
    return refusal(f"it has {name}, and sound cannot be trained", name)


def refuse_in_prompt(cells: Cells, row: Row, question_column: str | None) -> None:
    """Raise BadRow if an unread key belongs in the prompt, such as a `context` or a video's path."""
    refuse_in_turn(cells)
    for name, value in cells.unread().items():
        if _MEDIA_FILE.fullmatch(name) and not row.references and cells.settings.image_column != "":
            raise _unread_medium(name)
        if name == "chat_template_kwargs":
            raise refusal(f"it has {name}, and all rows are rendered alike", name)
        if name in _CONTEXT and question_column and str(value).strip() not in row.question:
            advice = f"Pass --question-column {name},{question_column} to put it before the question"
            raise refusal(f"it has a {name} that the model would not see", name, advice)


def refuse_in_answer(cells: Cells, row: Row, is_chat: bool, agree: Agree) -> None:
    """Raise BadRow if an unread key marks the answer as bad, gives a rejected answer, or weights the row.

    These keys matter only for a row that is trained on or scored.
    """
    settings, unread = cells.settings, cells.unread()
    picks_a_side = re.search("chosen|preferred", settings.answer_column or "", re.IGNORECASE)
    for name, value in unread.items():
        if _is_marked_bad(name, value, row, is_chat or bool(cells.first(["completion", "response"])), agree):
            advice = "Pass --skip-bad-rows to leave such rows out"
            raise refusal(f"its {name} of {text_of(value, name)} marks its answer as bad", name, advice)
        if REJECTED.fullmatch(name) and truth_of(value) is not False and not picks_a_side:
            cause = f"it has {name}, and supervised training cannot learn from a rejected answer"
            raise refusal(cause, name, "Pass --objective dpo")
        # Beside plain columns, a weight is more often that of the thing in the image.
        if _ROW_WEIGHT.fullmatch(name) or (is_chat and name in ("weight", "train", "training", "mask")):
            values = value if isinstance(value, list) else [value]
            if not all(map(truth_of, values)) and str(value).lower() != "user":  # NeMo masks the user, as we do
                cause = f"it has a {name} of {text_of(value, name)[:40]}, and all rows count alike"
                raise refusal(cause, name, "Give each answer that is context only a weight of 0")


def _is_marked_bad(name: str, value: Any, row: Row, is_dialogue: bool, agree: Agree) -> bool:
    """Return whether this key and value say that the row's answer is a bad one, as KTO's labels do."""
    if _GOOD_FLAG.fullmatch(name):
        return truth_of(value) is False
    if name not in ("label", "loss"):
        return bool(_BAD_FLAG.fullmatch(name) and truth_of(value))
    # A label may also be a class, which the answer puts into words.
    word, said = str(value).strip().lower(), (row.answer or "").strip(" .").lower()
    is_bad = word == "false"
    if name == "label" and is_dialogue:
        is_binary = agree("labels", set() if truth_of(value) is None else {"binary"})
        is_bad |= bool(is_binary and word == "0") or word in ("bad", "rejected", "undesirable", "incorrect")
    return is_bad and said not in ("no", "false", word)
