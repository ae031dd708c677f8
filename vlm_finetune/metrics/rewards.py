"""Computes GRPO's rewards, which are built-in scores or the user's functions with TRL's signature."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.config.objective import FROM_PYTHON, NamedReward
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.metrics.detection import ROW_SCORE
from vlm_finetune.metrics.json_fields import is_json
from vlm_finetune.metrics.references import reply_of
from vlm_finetune.metrics.score import UNREADABLE_CALLS, AnswerScores, score_answers, score_empty_answers
from vlm_finetune.metrics.tallies import values_by_row
from vlm_finetune.utils.errors import UserError, suggestion
from vlm_finetune.utils.user_code import blamed_on, load_function

CHECKED_ROWS = 1000
_STANDARD_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "reference",
    "trainer_state",
    "log_metric",
    "log_extra",
)


@dataclass(frozen=True)
class Rewarded:
    """Contains the reward of one answer."""

    total: float
    parts: dict[str, float]
    """The value of each reward before it is weighted. A reward that does not apply to the row is left out."""
    logged: dict[str, float] = field(default_factory=dict)
    """The values that the functions passed to `log_metric` for this answer's group."""


class Rewards:
    """Computes the weighted rewards of answers. Creating it runs the user's files that the rewards name.

    With `shows_reasoning`, a function gets all that the model wrote, as in TRL. Built-in scores get only the answer.
    """

    def __init__(self, rewards: Sequence[NamedReward], shows_reasoning: bool = True) -> None:
        self._shows_reasoning = shows_reasoning
        self._rewards, self.names = rewards, [reward.name for reward in rewards]
        self._functions = {reward.name: _function(reward) for reward in rewards if reward.is_code}

    def check(self, rows: Sequence[Row], chat: ToolChatFormat | None = None) -> None:
        """Refuse rewards that do not suit these rows. No function is called, since it may be slow or cost money."""
        scores = [name for name in self.names if name not in self._functions]
        rows = rows[:: len(rows) // CHECKED_ROWS + 1]
        applying = [_built_in(row, score_empty_answers([row], chat), [""]) for row in rows] if scores else []
        known = dict.fromkeys(name for of_row in applying for name in of_row)
        for name in scores:
            if name not in known:
                raise UserError(
                    f"--reward {name} is no score that applies to these rows, and no FILE.py:FUNCTION. "
                    + suggestion(name, known)
                )
        if not self._functions:  # a user's function may apply to any row
            for row, of_row in zip(rows, applying, strict=False):
                if of_row.keys().isdisjoint(scores):
                    suitable = ROW_SCORE if ROW_SCORE in of_row else "exact_match"
                    raise UserError(f"{row.location}: no reward applies to its answer. Add one, such as {suitable}.")
        columns = [*_STANDARD_ARGUMENTS, *dict.fromkeys(name for row in rows for name in row.columns or ())]
        for name, function in self._functions.items():
            for wanted in _named_parameters(function):
                if wanted.default is wanted.empty and wanted.name not in columns:
                    raise UserError(
                        f"The reward {name} takes {wanted.name}, and the rows have no such column. "
                        + suggestion(wanted.name, columns)
                    )

    def __call__(self, row: Row, answers: Sequence[Generation], step: int | None = None) -> list[Rewarded]:
        """Return the reward of each answer to one row.

        A user's function gets one prompt's answers at a time, so what it sees does not depend on the number of devices.
        """
        answers = [_without_cut_reasoning(answer) for answer in answers]
        values, logged = {}, dict[str, float]()
        if len(self._functions) < len(self._rewards):
            scores = score_answers([row] * len(answers), dict(enumerate(answers)))
            values = _built_in(row, scores, [reply_of(answer).text for answer in answers])
        for reward in (reward for reward in self._rewards if reward.is_code):
            try:
                values[reward.name] = self._call(reward, row, answers, step, logged)
            except UserError as error:
                raise UserError(f"{row.location}: the reward {reward.name} failed. {error}") from error
        rewarded = []
        for position in range(len(answers)):
            of_answer = {name: values[name][position] for name in self.names if name in values}
            parts = {name: value for name, value in of_answer.items() if value is not None}
            if not parts:
                raise UserError(f"{row.location}: no reward applies to it. A function that returns None does not.")
            total = sum(reward.weight * parts.get(reward.name, 0) for reward in self._rewards)
            rewarded.append(Rewarded(total, parts, logged))
        return rewarded

    def _call(
        self, reward: NamedReward, row: Row, answers: Sequence[Generation], step: int | None, logged: dict[str, float]
    ) -> list[float | None]:
        """Call a user's reward function with the arguments that it takes, and check what it returns."""
        function, arguments = self._functions[reward.name], _arguments(row, answers, step, self._shows_reasoning)
        arguments["log_metric"] = lambda name, value: logged.update({str(name): float(value)})
        arguments["log_extra"] = lambda *_, **__: None  # TRL adds these to its table of completions
        named = _named_parameters(function)
        required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        arguments = {name: [None] * len(answers) for name in required} | arguments  # this row may lack a column
        if all(
            parameter.kind is not parameter.VAR_KEYWORD for parameter in inspect.signature(function).parameters.values()
        ):
            arguments = {
                parameter.name: arguments[parameter.name] for parameter in named if parameter.name in arguments
            }
        with blamed_on(Path(reward.source.rpartition(":")[0]).expanduser()):
            returned = function(**arguments)
            if inspect.iscoroutine(returned):
                with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
                    returned = thread.submit(asyncio.run, returned).result()
        try:
            values = [None if value is None else float(value) for value in returned]
        except (TypeError, ValueError) as error:
            raise UserError(f"It returned {returned!r:.80}. Return a list with a number for each answer.") from error
        if len(values) != len(answers):
            raise UserError(f"It returned {len(values)} value(s) for {len(answers)} answers. Return one for each.")
        for value, answer in zip(values, answers, strict=True):
            if value is not None and not math.isfinite(value):
                raise UserError(f"It gave {value} to the answer {answer.text[:80]!r}. Return a finite number.")
        return values


def _function(reward: NamedReward) -> Callable[..., Any]:
    """Return a user's reward function, loading it from its file if needed."""
    if reward.source.startswith(FROM_PYTHON) and not reward.function:
        raise UserError(f"The reward {reward.name} was a function in Python. Give it again, with reward= or --reward.")
    return reward.function or load_function(reward.source, "--reward")


def _named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return a function's parameters, without `*args` and `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def _arguments(row: Row, answers: Sequence[Generation], step: int | None, shows_reasoning: bool) -> dict[str, Any]:
    """Return the arguments that TRL gives a reward function. Most are lists with one item for each answer."""
    prompt = [{"role": turn.role, "content": turn.text} for turn in row.prompt]
    columns = {"reference": row.answer} | (row.columns or {}) | {"prompts": prompt}

    def content(answer: Generation) -> str:
        return answer.with_reasoning if shows_reasoning and answer.with_reasoning and not answer.calls else answer.text

    return {name: [deepcopy(value) for _ in answers] for name, value in columns.items()} | {
        "completions": [[{"role": "assistant", "content": content(answer)} | _calls(answer)] for answer in answers],
        "completion_ids": [list(answer.token_ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=(step or 1) - 1),
    }


def _calls(answer: Generation) -> dict[str, Any]:
    """Return the `tool_calls` entry of an answer's chat message, or an empty dict if it makes no call."""
    calls = [{"type": "function", "function": call.as_json()} for call in answer.calls or ()]
    return {"tool_calls": calls} if calls else {}


def _built_in(row: Row, scores: AnswerScores, texts: Sequence[str]) -> dict[str, list[float | None]]:
    """Turn the scores of one row's answers into rewards, in which higher is always better."""
    if scores.unreadable:
        raise UserError(f"{row.location}: its reference is a tool call. {UNREADABLE_CALLS}")
    # As a reward, json_valid needs no reference, and so applies to every row.
    rewards: dict[str, list[float | None]] = {"json_valid": [float(is_json(text)) for text in texts]}
    for name, tally in scores.tallies.items():
        rewards[name] = values_by_row(tally * [-1, 1] if name in LOWER_IS_BETTER else tally)
    return rewards


def _without_cut_reasoning(answer: Generation) -> Generation:
    """Return an empty answer if the token limit cut off the reasoning, and otherwise the answer as it is."""
    if not answer.cut_in_reasoning:
        return answer
    return replace(answer, text="", calls=None if answer.calls is None else ())
