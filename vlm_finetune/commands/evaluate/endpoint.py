"""Reads the rows on which a server is scored, and collects its answers."""

from typing import Any

from vlm_finetune.commands.evaluate.outputs import Questions, collect_outputs
from vlm_finetune.data.boxes import box_parts
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.engine.generation.choices import Choices
from vlm_finetune.engine.generation.generator import OPEN_LIMIT
from vlm_finetune.metrics.outputs import Outputs
from vlm_finetune.runs.endpoint import Endpoint
from vlm_finetune.runs.endpoint_answerer import EndpointAnswerer
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import counted, say

_BYTES_PER_TOKEN = 2


def read_questions(endpoint: Endpoint, dataset: str | None, choices: Choices | None) -> tuple[Questions, str]:
    """Return the questions of a dataset as the command's flags read them, and words that say which they are."""
    if dataset is None:
        raise UserError(f"{endpoint.url} has no validation rows of its own. Pass --dataset.")
    split = endpoint.flags.get("split")
    rows = [row for _, row in read_rows(dataset, split, endpoint.settings_for(dataset), decode=True, is_scored=True)]
    return Questions(rows, endpoint.settings, choices=choices), f"{dataset} ({split})" if split else dataset


def require_sendable(answerer: EndpointAnswerer, questions: Questions) -> None:
    """Raise a `UserError` if the server cannot be scored on these rows. This comes before any answer is paid for."""
    boxed = next((row for row in questions.to_answer.values() if box_parts(row.turns)), None)
    if boxed:
        raise UserError(f"{boxed.location} has boxes, and it is not known how a server's model writes those.")
    if not questions.to_answer:
        raise UserError("The rows are plain text, which has only a loss, and a server gives none.")
    _ = answerer.model


def server_token_limit(questions: Questions) -> int:
    """Return the most tokens that a server's answer may have. It is generous, since we do not know its tokenizer."""
    longest = max((len((row.answer or "").encode()) for row in questions.asked.values()), default=0)
    return questions.settings.max_new_tokens or max(OPEN_LIMIT, longest // _BYTES_PER_TOKEN)


def endpoint_outputs(answerer: EndpointAnswerer, questions: Questions, token_limit: int, title: str) -> Outputs:
    """Return the server's answers. `title` names the progress bar."""
    say(f"Sending {counted(len(questions.to_answer), 'row')} to {answerer.url}.")
    return collect_outputs([answerer], questions, None, token_limit, title)[0]


def endpoint_facts(answerer: EndpointAnswerer, questions: Questions) -> dict[str, Any]:
    """Return the entries of a report that say who answered."""
    facts = {"run": answerer.url, "checkpoint": None, "model": answerer.model, "precision": None}
    return facts | {"json_schema": questions.schema}
