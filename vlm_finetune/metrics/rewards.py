"""GRPO's rewards: our scores by name, and the user's functions with TRL's signature."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.config.objective import FROM_PYTHON, NamedReward
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.metrics.answers import UNREADABLE_CALLS, AnswerScores, score_answers, score_empty_answers
from vlm_finetune.metrics.detection import ROW_SCORE
from vlm_finetune.metrics.replies import reply_of
from vlm_finetune.metrics.tallies import is_json, values_by_row
from vlm_finetune.utils.errors import UserError, suggestion
from vlm_finetune.utils.user_code import blamed_on, load_function

CHECKED_ROWS = 1000
_OURS = ("prompts", "completions", "completion_ids", "reference", "trainer_state")


@dataclass(frozen=True)
class Rewarded:
    total: float
    parts: dict[str, float]
    """Before their weights. One that does not apply to the row is left out."""


class Rewards:
    """Making one runs the files that it names."""

    def __init__(self, rewards: Sequence[NamedReward]) -> None:
        self._rewards, self.names = rewards, [reward.name for reward in rewards]
        self._functions = {each.name: _function(each) for each in rewards if each.is_code}

    def check(self, rows: Sequence[Row], chat: ToolChatFormat | None = None) -> None:
        """Refuse rewards that do not suit these rows. No function is called, since it may be slow or cost money."""
        scores = [name for name in self.names if name not in self._functions]
        rows = rows[:: len(rows) // CHECKED_ROWS + 1]
        applying = [_built_in(row, score_empty_answers([row], chat), [""]) for row in rows] if scores else []
        known = dict.fromkeys(name for own in applying for name in own)
        for name in (name for name in scores if name not in known):
            raise UserError(
                f"--reward {name} is no score that applies to these rows, and no FILE.py:FUNCTION. "
                + suggestion(name, known)
            )
        for row, own in zip(rows, applying if not self._functions else [], strict=False):
            if own.keys().isdisjoint(scores):
                suitable = ROW_SCORE if ROW_SCORE in own else "exact_match"
                raise UserError(f"{row.location}: no reward applies to its answer. Add one, such as {suitable}.")
        columns = [*_OURS, *dict.fromkeys(name for row in rows for name in row.columns or ())]
        for name, function in self._functions.items():
            for wanted in (each for each in _named_parameters(function) if each.default is each.empty):
                if wanted.name not in columns:
                    raise UserError(
                        f"The reward {name} takes {wanted.name}, and the rows have no such column. "
                        + suggestion(wanted.name, columns)
                    )

    def __call__(self, row: Row, answers: Sequence[Generation], step: int | None = None) -> list[Rewarded]:
        """A function gets one prompt's answers at a time, so that the devices change nothing that it sees."""
        answers = [_without_cut_reasoning(answer) for answer in answers]
        values = {}
        if len(self._functions) < len(self._rewards):
            scores = score_answers([row] * len(answers), dict(enumerate(answers)))
            values = _built_in(row, scores, [reply_of(answer).text for answer in answers])
        for reward in (reward for reward in self._rewards if reward.is_code):
            try:
                values[reward.name] = self._call(reward, row, answers, step)
            except UserError as error:
                raise UserError(f"{row.location}: the reward {reward.name} failed. {error}") from error
        rewarded = []
        for place in range(len(answers)):
            own = {name: values[name][place] for name in self.names if name in values}
            if not (parts := {name: value for name, value in own.items() if value is not None}):
                raise UserError(f"{row.location}: no reward applies to it. A function that returns None does not.")
            rewarded.append(Rewarded(sum(each.weight * parts.get(each.name, 0) for each in self._rewards), parts))
        return rewarded

    def _call(
        self, reward: NamedReward, row: Row, answers: Sequence[Generation], step: int | None
    ) -> list[float | None]:
        function, arguments = self._functions[reward.name], _arguments(row, answers, step)
        named = _named_parameters(function)
        arguments = {each.name: [None] * len(answers) for each in named if each.default is each.empty} | arguments
        if all(each.kind is not each.VAR_KEYWORD for each in inspect.signature(function).parameters.values()):
            arguments = {each.name: arguments[each.name] for each in named if each.name in arguments}
        with blamed_on(Path(reward.source.rpartition(":")[0]).expanduser()):
            returned = function(**arguments)
            if inspect.iscoroutine(returned):
                with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has a loop already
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
    if reward.source.startswith(FROM_PYTHON) and not reward.function:
        raise UserError(f"The reward {reward.name} was a function in Python. Give it again, with reward= or --reward.")
    return reward.function or load_function(reward.source, "--reward")


def _named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def _arguments(row: Row, answers: Sequence[Generation], step: int | None) -> dict[str, Any]:
    prompt = [{"role": turn.role, "content": turn.text} for turn in row.prompt]
    columns = {"reference": row.answer} | (row.columns or {}) | {"prompts": prompt}
    return {name: [deepcopy(value) for _ in answers] for name, value in columns.items()} | {
        "completions": [[{"role": "assistant", "content": answer.text} | _calls(answer)] for answer in answers],
        "completion_ids": [list(answer.token_ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=(step or 1) - 1),
    }


def _calls(answer: Generation) -> dict[str, Any]:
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
    """Reasoning that the token limit cut off is no answer, and makes no call."""
    if not answer.cut_in_reasoning:
        return answer
    return replace(answer, text="", calls=None if answer.calls is None else ())
