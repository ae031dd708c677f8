"""Splits a row into the source that a seq2seq model's encoder reads and the target that its decoder writes."""

import re
from collections.abc import Sequence

from vlm_finetune.data.encoding.chat_format import ChatFormat
from vlm_finetune.data.row import BadRow, Turn
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError


class Seq2SeqFormat:
    """Formats rows for a model with an encoder and a decoder, such as T5 or BART."""

    def __init__(self, spec: ModelSpec, chat: ChatFormat) -> None:
        self._tokenizer, self._chat = spec.tokenizer, chat
        start = getattr(spec.config, "decoder_start_token_id", None)
        if start is None:
            start = getattr(spec.config.get_text_config(decoder=True), "bos_token_id", None)
        if start is None:
            raise UserError(f"The config of {spec.name} has no decoder_start_token_id. Add it to config.json.")
        self.start: int = start

    def source_and_target(self, turns: Sequence[Turn]) -> tuple[str, str]:
        """Return the text before the last trained answer, and that answer.

        The target is never a part of the source, or the model would learn to copy it.
        """
        if turns[0].role == "document":
            return _halves(turns[0].text)
        answers = [number for number, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
        if not answers or answers[-1] == 0:
            raise BadRow("it needs an input and then an answer, since the model has an encoder and a decoder.")
        return self.source(turns[: answers[-1]]), turns[answers[-1]].text

    def source(self, turns: Sequence[Turn]) -> str:
        """Return the encoder's text. Without a chat template, the turns are joined as plain text."""
        if turns[0].role == "document" or self._tokenizer.chat_template:
            return self._chat.render_prompt(turns)
        if all(turn.role != "assistant" for turn in turns):
            return "\n\n".join(turn.text for turn in turns)
        return "".join(f"{turn.role.capitalize()}: {turn.text}\n" for turn in turns) + "Assistant:"

    def decoder_ids(self, text: str) -> list[int]:
        """Return the decoder's tokens: its start token, then the target, then exactly one end token."""
        self._chat.refuse_control_tokens(text, is_answer=True)
        ids = list(self._tokenizer(text_target=text, verbose=False)["input_ids"])
        end = self._tokenizer.convert_tokens_to_ids(self._chat.end_tokens[-1])
        ending = [] if ids[-1:] == [end] else [end]
        if ids[:1] == [self.start]:
            ids = ids[1:]
        return [self.start, *ids, *ending]


def _halves(text: str) -> tuple[str, str]:
    """Split a plain document in the middle, so that the model learns to continue the first half."""
    text = text.strip()
    if len(text) < 2:
        raise BadRow("its text is too short to split into an input and a continuation.")
    cut = middle_of(text)
    return text[:cut].rstrip(), text[cut:].lstrip()


def middle_of(text: str) -> int:
    """Return the position of the first space soon after the middle of the text, or else the middle itself."""
    middle = len(text) // 2
    space = re.compile(r"\s").search(text, middle, middle + middle // 2 + 1)
    return space.start() if space else middle
