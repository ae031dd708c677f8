"""Defines the `Answerer` for a server with OpenAI's chat API. It asks through OpenAI's own client."""

import json
import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vlm_finetune.config.section import PREDICTIONS
from vlm_finetune.data.boxes import box_parts
from vlm_finetune.data.row import BadRow, Generation, Row
from vlm_finetune.engine.generation.answerer import OnToken
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.runs import endpoint_requests as requests
from vlm_finetune.runs.endpoint import Endpoint
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.files import cache_root, fingerprint, write_atomically
from vlm_finetune.utils.imports import require
from vlm_finetune.utils.terminal import visible, warn, warn_once

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRIES = 5
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
"""The errors from reading a reply that has another form than that of OpenAI's API."""
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class EndpointAnswerer:
    """Sends each row to a server, `--batch-size` rows at a time.

    Each reply is kept in a file until `finish` is called, so that a command that was stopped pays for no answer twice.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._key = endpoint, os.environ.get(KEY_VARIABLE, "").strip()
        self.url, address = endpoint.url, urlsplit(endpoint.url)
        if self._key and address.scheme == "http" and address.hostname not in _THIS_MACHINE:
            raise UserError(
                f"Plain HTTP would show the key in {KEY_VARIABLE} to others on the network. "
                "Use an https URL, or unset that variable if the server needs no key."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has a character that no key has, such as a curly quote. Set it again.")
        self._openai: Any = require("openai", "endpoint", "Asking a server")
        # A redirect, or a proxy that can read plain HTTP, would get the images at another address than the user's.
        http = self._openai.DefaultHttpxClient(follow_redirects=False, trust_env=endpoint.url.startswith("https"))
        self._client = self._openai.OpenAI(
            base_url=endpoint.url, api_key=self._key or "none", max_retries=_RETRIES, http_client=http
        )
        self._folder = cache_root(endpoint.settings.fast.cache_dir) / "replies"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot keep replies in {self._folder}: {error.strerror}. Pass --cache-dir.") from error
        self._kept: set[Path] = set()
        self.images_to_store: Collection[str] | None = ()
        """It has no effect, since the server computes the image features."""

    @cached_property
    def model(self) -> str:
        """Return the name of the model to ask: --served-model, or else the only one that the server offers."""
        if "served_model" in self._endpoint.flags:
            return str(self._endpoint.flags["served_model"])
        try:
            offered = list(self._client.models.list())
        except (self._openai.OpenAIError, AttributeError) as error:  # the second, if the reply is no JSON
            advice = f"Check the URL and {KEY_VARIABLE}, or pass --served-model."
            raise UserError(f"Cannot list the models of {self._endpoint.url}: {self._said(error)} {advice}") from None
        if len(offered) == 1 or (offered and offered[0].owned_by == "vlm-finetune"):  # ours lists the tuned one first
            return str(offered[0].id)
        names = visible(", ".join(model.id for model in offered[:20]))
        raise UserError(f"{self._endpoint.url} has {len(offered)} models, such as: {names}. Pass --served-model.")

    def check(self, row: Row) -> None:
        """Raise `BadRow` if the row cannot be sent."""
        if row.turns[0].role == "document":
            raise BadRow("it is plain text with no question. Pass --prompt.")
        if box_parts(row.prompt):
            raise BadRow("its question has boxes, and it is not known how the server's model writes those.")

    def answer(self, rows: Sequence[Row], sampling: Sampling, on_token: OnToken | None = None) -> list[Generation]:
        """Return one answer for each row, in order. A request that fails raises an error that names its row."""
        model, threads = self.model, ThreadPoolExecutor(self._endpoint.settings.evaluation.batch_size, "request")
        try:
            asked = [threads.submit(self._answer, row, sampling, model) for row in rows]
            for done in as_completed(asked):
                done.result()
                if on_token:
                    on_token(True)
            return [done.result() for done in asked]
        except KeyboardInterrupt:
            warn("Waiting for the requests under way, so that their replies are kept.")
            raise
        finally:
            threads.shutdown(cancel_futures=True)  # this waits for the requests under way, whose replies are kept

    def identity(self) -> dict[str, Any]:
        """Return the server's URL, its model and the settings that affect the prompts."""
        return {"weights": [self._endpoint.url, self.model], **self._endpoint.settings.affecting(PREDICTIONS)}

    def finish(self) -> None:
        """Delete the replies so far, once they are saved elsewhere. The server may have another model next time."""
        while self._kept:
            self._kept.pop().unlink(missing_ok=True)

    def _answer(self, row: Row, sampling: Sampling, model: str) -> Generation:
        """Return the answer to one row, from an earlier command's reply if there is one."""
        write = requests.decision_request if sampling.choices else requests.chat_request
        read = requests.decision_answer if sampling.choices else requests.chat_answer
        try:
            request = write(row, sampling) | {"model": model}
            path = self._folder / f"{fingerprint(self._endpoint.url, json.dumps(request))}.json"
            is_kept = path.exists()
            if is_kept and path not in self._kept:
                warn_once(f"Replies from a stopped command are used. If the model has changed, delete {self._folder}.")
            content = path.read_bytes() if is_kept else self._send(request, bool(sampling.choices))
            reply = json.loads(content)
            if reply.get("error"):  # some gateways send an error with the status 200
                raise RunError(str(reply["error"]))
            answer = read(reply, row, sampling)
        except (self._openai.OpenAIError, BadRow, RunError, *_UNREADABLE) as error:
            is_refused = isinstance(error, BadRow) or 400 <= getattr(error, "status_code", 0) < 500
            message = (
                f"{self._endpoint.url} gave no answer to {row.location}: {self._said(error)}\n"
                "The answers so far are kept. Run the command again, without this row if it always fails."
            )
            raise (UserError if is_refused else RunError)(message) from None  # the cause may have the key
        self._kept.add(path)
        write_atomically(path, content)
        return answer

    def _send(self, request: dict[str, Any], has_choices: bool) -> bytes:
        """Send one request, and return the body of its reply."""
        resource = self._client.decisions if has_choices else self._client.chat.completions
        try:
            return bytes(resource.with_raw_response.create(**request).content)
        except self._openai.BadRequestError as error:
            if error.param != "temperature" or "temperature" not in request:
                raise
            warn_once("This model takes no temperature, so its answers can differ from one command to the next.")
            return self._send({name: value for name, value in request.items() if name != "temperature"}, has_choices)

    def _said(self, error: Exception) -> str:
        """Return an error's message without the key, which a server may quote."""
        is_unreadable = not isinstance(error, self._openai.OpenAIError | BadRow | RunError)
        text = "its reply is not in the form of OpenAI's API." if is_unreadable else str(error)
        return visible(text.replace(self._key, "[the key]") if self._key else text)[:500]
