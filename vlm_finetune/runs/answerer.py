"""Defines the `Answerer` for a saved run, which `predict` and `serve` share."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from vlm_finetune.config.section import PREDICTIONS
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.truncation import encode_enough
from vlm_finetune.data.row import BadRow, Generation, Row
from vlm_finetune.engine.generation.answerer import OnToken
from vlm_finetune.engine.generation.generator import OPEN_LIMIT, Sampling
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer, Postprocessor
from vlm_finetune.engine.generation.schema import load_schema
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import speed_up, use_fused_lora
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.runs.endpoint import Endpoint
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_network
from vlm_finetune.utils.ownership import file_digest


class RunAnswerer:
    """Gives a saved run's answers to a user. It loads the weights when they are first needed."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self.images_to_store: Collection[str] | None = ()
        """The digests of the images whose features go to the feature store. None stands for every image."""
        self._is_sped_up = False
        self._was_compared_on_clips = False

    @cached_property
    def network(self) -> Network:
        """Return the run's model. It takes the stock forward pass until `speed_up` is called."""
        network = open_network(self.run)
        use_fused_lora(network, self.run.settings)
        return network

    @cached_property
    def postprocessor(self) -> Postprocessor:
        """Return the post-processing for a user, who gets boxes in pixels and a schema's JSON unchanged."""
        return Postprocessor(self.run.encoder, self.run.boxes, keeps_schema_answers=True)

    @cached_property
    def _loaded(self) -> NetworkAnswerer:
        return NetworkAnswerer(self.network, self.run.settings.evaluation.batch_size, self.postprocessor)

    def speed_up(self) -> None:
        """Compare the fast path with the stock pass, and turn it on. For a single question, this costs too much time.

        The comparison includes a video clip only once the encoder has met one, so it is repeated after the first clip.
        """
        meets_clips = self.run.encoder.meets_clips
        if not self._is_sped_up or (meets_clips and not self._was_compared_on_clips):
            speed_up(self.network, self.run.settings, "generation")
            self._is_sped_up, self._was_compared_on_clips = True, meets_clips

    def check(self, row: Row) -> None:
        """Raise `BadRow` if the model cannot answer this row. No weights are loaded."""
        checked_prompt(row, self.run.encoder)
        self.postprocessor.check(row)

    def answer(self, rows: Sequence[Row], sampling: Sampling, on_token: OnToken | None = None) -> list[Generation]:
        """Return one answer for each row, in order, with tool calls parsed and boxes in pixels."""
        if self._is_sped_up:
            self.speed_up()  # `check` may have met the first clip in the meantime
        self._loaded.images_to_store = self.images_to_store
        return self._loaded.answer(rows, sampling, on_token)

    def finish(self) -> None:
        """Do nothing. An answerer that asks a server forgets its replies here."""

    def identity(self) -> dict[str, Any]:
        """Return digests of the run's weights and processor, and the settings that affect its answers."""
        run = self.run
        folder = run.result if run.step is None else run.folder.checkpoint(run.step)
        return {
            "weights": _file_digests(folder.glob("*.safetensors")),
            "--model": weights_signature(run.spec),
            "processor or config": [run.spec.processor.chat_template, _file_digests(run.result.glob("*config.json"))],
            **run.settings.affecting(PREDICTIONS),
        }


def _file_digests(paths: Iterable[Path]) -> list[str]:
    return [file_digest(path) for path in sorted(paths)]


def checked_prompt(row: Row, encoder: RowEncoder) -> EncodedRow:
    """Encode a row's prompt. Raises `BadRow` if the model cannot take it, or would have no room to answer."""
    asked = replace(row, turns=row.prompt)
    context_length = encoder.spec.context_length
    part, prompt = encode_enough(asked, encoder.encode_prompt, context_length, False)
    if context_length and len(prompt) >= context_length:
        tokens = f"{'' if part is asked else 'more than '}{len(prompt):,} tokens"
        raise BadRow(f"its prompt has {tokens}, and the model reads {context_length:,} at most. Shorten it.")
    return prompt


def token_limit_of(run: SavedRun) -> int:
    """Return the most tokens in an answer to a new question, for `predict`, `serve` and an export alike."""
    for_boxes = run.boxes["most_tokens"] * 5 // 4 if run.boxes else 0
    # A run's own limit may have been lowered to fit its validation answers, so it can only raise the default.
    run_limit = run.settings.evaluation.max_new_tokens or 0
    return int(run.flags.get("max_new_tokens") or max(run_limit, OPEN_LIMIT, for_boxes))


def sampling_of(run: SavedRun | Endpoint) -> Sampling:
    """Return the default sampling for a new question: greedy, with the run's token limit and JSON schema."""
    schema = run.settings.evaluation.json_schema
    limit = run.flags.get("max_new_tokens", OPEN_LIMIT) if isinstance(run, Endpoint) else token_limit_of(run)
    with_confidence = run.settings.evaluation.confidence
    return Sampling(limit, schema=None if schema is None else load_schema(schema), with_confidence=with_confidence)
