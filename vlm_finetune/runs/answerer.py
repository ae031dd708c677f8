"""What `predict` and `serve` share: how a saved run answers on one device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from vlm_finetune.data.boxes import Frame
from vlm_finetune.data.encoding.box_answers import list_in_pixels, sentence_in_pixels
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.long_rows import encode_enough
from vlm_finetune.data.encoding.replies import with_calls
from vlm_finetune.data.row import BadRow, Generation, Row, uses_tools
from vlm_finetune.engine.generation.generator import OPEN_LIMIT, Generator, Sampling
from vlm_finetune.engine.generation.schema import load_schema
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import speed_up, use_fused_lora
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_network


@dataclass
class Answerer:
    """The weights are loaded when they are first needed."""

    run: SavedRun
    sampling: Sampling
    _is_sped_up: bool = False
    _was_compared_on_clips: bool = False

    @cached_property
    def network(self) -> Network:
        network = open_network(self.run)
        use_fused_lora(network, self.run.settings)
        return network

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.network, batch_size=self.run.settings.evaluation.batch_size)

    def speed_up(self) -> None:
        """Compare the fast path with the stock pass, and turn it on. That is not worth its time for one question.

        The comparison includes a clip only once the encoder has met one, so it is repeated after the first clip.
        """
        meets_clips = self.run.encoder.meets_clips
        if not self._is_sped_up or (meets_clips and not self._was_compared_on_clips):
            speed_up(self.network, self.run.settings, "generation")
            self._is_sped_up, self._was_compared_on_clips = True, meets_clips

    def check(self, row: Row) -> None:
        checked_prompt(row, self.run.encoder)

    def answer(self, rows: Sequence[Row], worth_storing: Collection[str] | None = ()) -> list[Generation]:
        if self._is_sped_up:
            self.speed_up()  # `check` may have met the first clip since
        self.network.images.begin_step(worth_storing)
        return list(map(self.for_user, rows, self.generator.generate(rows, self.sampling)))

    def rewrites(self, row: Row) -> bool:
        """Whether `for_user` may change this row's answer. One that is held to a schema stays."""
        return self.sampling.schema is None and (uses_tools(row.turns) or bool(self.run.boxes and row.images))

    def for_user(self, row: Row, generation: Generation) -> Generation:
        """Calls are parsed, and boxes are given in the pixels of the row's first image."""
        if not self.rewrites(row):
            return generation
        generation = with_calls(self.run.encoder.chat, row, generation)
        if not ((boxes := self.run.boxes) and row.images):
            return generation
        frame = self.run.encoder.boxes.frame(row.images[0])
        return replace(generation, text=self._in_pixels(generation.text, row.question, frame, boxes))

    def _in_pixels(self, text: str, question: str, frame: Frame, boxes: dict[str, Any]) -> str:
        """Convert the boxes in an answer. `boxes` says what the run's training rows had."""
        if question == boxes["prompt"]:
            return list_in_pixels(text, frame)
        box_format = self.run.encoder.boxes
        # A model that also learnt other answers may write numbers that are no box, such as those on a receipt.
        only_learnt_boxes = boxes.get("in_every_answer", False)
        is_list = "list" in boxes["forms"] and box_format.is_list(text)
        if "box" not in boxes["forms"]:
            return list_in_pixels(text, frame) if only_learnt_boxes or is_list else text
        is_trained_form = partial(box_format.is_trained_form, lengths=boxes.get("numbers", [2, 4]), in_list=is_list)
        return sentence_in_pixels(text, frame, None if only_learnt_boxes else is_trained_form)


def checked_prompt(row: Row, encoder: RowEncoder) -> EncodedRow:
    """Encode a row's prompt. Raises `BadRow` if the model cannot take it, or would have no room to answer."""
    asked, room = replace(row, turns=row.prompt), encoder.spec.context_length
    part, prompt = encode_enough(asked, encoder.encode_prompt, room, False)
    if room and len(prompt) >= room:
        tokens = f"{'' if part is asked else 'more than '}{len(prompt):,} tokens"
        raise BadRow(f"its prompt has {tokens}, and the model reads {room:,} at most. Shorten it.")
    return prompt


def token_limit_of(run: SavedRun) -> int:
    """Return the most tokens in an answer to a new question, for `predict`, `serve` and an export alike."""
    for_boxes = run.boxes["most_tokens"] * 5 // 4 if run.boxes else 0
    # A run's own limit may have been cut to fit its validation answers, so it only ever raises ours.
    own_limit = run.settings.evaluation.max_new_tokens or 0
    return int(run.flags.get("max_new_tokens") or max(own_limit, OPEN_LIMIT, for_boxes))


def sampling_of(run: SavedRun) -> Sampling:
    schema = run.settings.evaluation.json_schema
    return Sampling(token_limit_of(run), schema=None if schema is None else load_schema(schema))
