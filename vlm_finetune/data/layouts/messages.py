"""Reads lists of turns: `messages`, ShareGPT's and LLaVA's `conversations`, Gemini's `contents`, and `texts`."""

from dataclasses import dataclass, replace
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.calls import CALL_KEYS, calls_in_text, in_order, take_calls
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.parts import are_parts, read_parts
from vlm_finetune.data.layouts.placing import TAGS
from vlm_finetune.data.layouts.unsupported_keys import LOSS_KEY, refusal, refuse_in_turn, take_reasoning
from vlm_finetune.data.layouts.values import images_in, parsed_if_like, text_of, truth_of, unpacked
from vlm_finetune.data.row import BadRow, ImageReference, Part, Reasoning, Role, Text, ToolCall, Turn

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    **dict.fromkeys(CALL_KEYS, "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function", "function_response", "ipython"), "tool"),
}
_PAIRS: dict[str, Role] = {
    "system": "system",
    **dict.fromkeys(("user", "human", "question", "query", "input"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "answer", "response", "output"), "assistant"),
}
_SPEAKERS = ("role", "from", "speaker", "author")
_CONTENT = ("content", "value", "text", "parts")
_TRAINS = (
    *("weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "label", "train", "training"),
    *("trainable", "is_trainable", "should_train", "train_on", "has_loss", "compute_loss", "calculate_loss", "learn"),
)
_SKIPS = ("masked", "ignore", "skip", "ignore_loss", "skip_loss", "no_loss")
_TRAINS_QUESTIONS = ("train", "training", "loss_weight")
"""These flags ask to train a user's turn too. The tools that write the other flags apply them only to answers."""


@dataclass(frozen=True)
class TurnList:
    """Reads a conversation that is stored in one column, which has one of these names."""

    columns: tuple[str, ...]

    def matches(self, cells: Cells, settings: DataSettings) -> bool:
        """Return whether the record has a conversation in one of the columns."""
        column = cells.first(self.columns)
        return are_turns(cells.peek(column)) if column == "contents" else bool(cells.peek(column))

    def read(self, cells: Cells, settings: DataSettings) -> list[Turn]:
        """Return the conversation's turns. A `messages` column of plain text is a document."""
        column = cells.first(self.columns) or self.columns[0]
        value = unpacked(cells.take(column), column)
        if isinstance(value, str) and column == "messages":
            return [Turn.of("document", text_of(value, column))]
        return read_turns(value, cells, column)


def are_turns(value: Any) -> bool:
    """Return whether a value is a turn or a list of turns.

    A cell may also be JSON that the model should learn to write. So a turn must have a known role, and content.
    """
    value = parsed_if_like(value, r"""\[\s*\{\s*["'](role|from|content|value|parts)["']""")
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict) or not any(key in first for key in _CONTENT + CALL_KEYS):
        return False
    return any(str(first.get(key)).lower() in ROLES for key in _SPEAKERS[:2]) or first.keys() == {"parts"}


def read_turns(value: Any, cells: Cells, column: str) -> list[Turn]:
    """Read a list of turns. `cells` is the record, and `column` is the key that the list stood under."""
    items = unpacked([value] if isinstance(value, dict) and are_turns(value) else value, column)
    if not isinstance(items, list) or not items:
        raise BadRow(f"its {column} must be a list of turns.")
    turns, in_parts = [], False
    for item in items:
        if isinstance(item, list) and len(item) == 2:
            item = {"user": item[0], "assistant": item[1]}
        if not isinstance(item, dict):
            raise refusal(f"each turn of its {column} must be an object with a role and content", column)
        turn = cells.inside(item, column)
        turns += _turns(turn, column, in_parts)
        refuse_in_turn(turn)
        in_parts = in_parts or (turns[-1].role == "user" and isinstance(item.get("content"), list))
    return in_order(turns)


def _turns(cells: Cells, column: str, in_parts: bool) -> list[Turn]:
    """Read one item of a conversation. It gives several turns if it is a question with its answer, or has results.

    `in_parts` says whether an earlier user turn had a list of parts as its content.
    """
    speaker = cells.take(cells.filled(_SPEAKERS)) or ("user" if "parts" in cells else None)
    if speaker is None:
        named = {role: name for name, role in reversed(_PAIRS.items()) if cells.peek(name) is not None}
        if not named:
            raise BadRow(f"a turn of its {column} has no role: its keys are {', '.join(cells.names()) or 'none'}.")
        roles = [role for role in dict.fromkeys(_PAIRS.values()) if role in named]
        return [_turn(role, cells, named[role], in_parts, has_flags=role == roles[-1]) for role in roles]
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(
            f"a turn has the role {speaker!r}. The roles are system, user (or human), assistant (or gpt), "
            "function_call (or tool_call) and tool (or observation)."
        )
    key = cells.filled(_CONTENT) or cells.first(_CONTENT)
    if key is None and not (role == "assistant" and cells.filled(CALL_KEYS)):
        refuse_in_turn(cells)
        raise BadRow(f"a turn has no content: its keys are {', '.join(cells.names())}.")
    key = key or "content"
    if str(speaker).strip().lower() in CALL_KEYS:
        parts = (*take_reasoning(cells), *calls_in_text(cells.take(key) or "", str(speaker)))
        return [Turn(role, parts, _is_trained(cells, role))]
    results = _results_in(cells, key) if role == "user" else []
    if results:
        return results
    turn = _turn(role, cells, key, in_parts, has_flags=True)
    if role == "tool":
        cells.take("name")
        return [replace(turn, call_id=str(cells.take("tool_call_id") or ""))]
    return [turn]


def _results_in(cells: Cells, key: str) -> list[Turn]:
    """Return tool turns for the results that Anthropic's format puts in a user turn, or [] if there are none.

    The turn's other parts follow them as a user turn.
    """
    content = cells.peek(key)
    items = content if isinstance(content, list) else []
    results = [item for item in items if isinstance(item, dict) and item.get("type") == "tool_result"]
    turns = []
    for result in (cells.inside(item, key) for item in results):
        cells.take(key)
        result.take("type")
        turn = _turn("tool", result, result.filled(_CONTENT) or "content", False, has_flags=False)
        turns.append(replace(turn, call_id=str(result.take("tool_use_id") or "")))
    others = [item for item in items if item not in results]
    return [*turns, Turn.of("user", *read_parts(others, cells, key))] if turns and others else turns


def _turn(role: Role, cells: Cells, key: str, in_parts: bool, has_flags: bool) -> Turn:
    """Read the turn whose content is under `key`. With `has_flags`, keys such as `weight` say whether it is trained."""
    value = cells.take(key)
    content = "" if value is None else value
    is_several = isinstance(content, list) and len(content) > 1 and all(type(item) is str for item in content)
    if is_several and key == "value" and cells.settings.reading_version > 1:
        raise BadRow("a turn's value is a list of texts. Keep one, or write the list as text if it is the answer.")
    is_json = role in ("assistant", "tool") and key != "parts" and not are_parts(content, in_parts)
    parts: list[Part] = [Text(text_of(content, key))] if is_json else read_parts(content, cells, key)
    if role == "assistant":
        thoughts = [*take_reasoning(cells), *(part for part in parts if isinstance(part, Reasoning))]
        parts = [part for part in parts if not isinstance(part, Reasoning)]
        text = "\n".join(thought.text for thought in thoughts if thought.text.strip())
        if text:
            parts.insert(0, Reasoning(text, thoughts[0].key))
        parts += take_calls(cells)
    elif any(isinstance(part, Reasoning | ToolCall) for part in parts):
        raise BadRow("it has reasoning or a tool call outside an answer. Move it to the assistant's turn.")
    else:
        name = cells.filled(("images", "image"))
        if name and not _shows_media(Turn(role, tuple(parts))):
            parts[:0] = map(ImageReference, images_in(cells.take(name), name))
    return Turn(role, tuple(parts), not has_flags or _is_trained(cells, role))


def _shows_media(turn: Turn) -> bool:
    """Return whether a turn already has an image or a video, as a part or as a tag in its text."""
    return bool(turn.media or TAGS.search(turn.text))


def _is_trained(cells: Cells, role: Role) -> bool:
    """Return whether a turn's flags, such as `weight`, let it be trained. Raise BadRow for an unsupported flag.

    A turn that is not an answer always gives True, because --train-on decides for such turns.
    """
    trained = True
    for name, value in cells.unread().items():
        truth = truth_of(value)
        if role != "assistant":
            if name in _TRAINS_QUESTIONS and truth is not False and cells.settings.train_on != "all":
                raise refusal(f"a {role} turn has a {name} of {value}", name, "Pass --train-on all")
            if name in _TRAINS and truth is False and cells.settings.train_on != "all":
                cells.take(name)
        elif name in _TRAINS + _SKIPS and truth is not None:
            cells.take(name)
            trained &= truth == (name in _TRAINS)
        elif LOSS_KEY.search(name):
            cause = f"a turn has a {name} of {text_of(value, name)[:60]}"
            raise refusal(cause, name, "Give it a weight of 1 to train all of it, and of 0 to train none")
    return trained or role != "assistant"
