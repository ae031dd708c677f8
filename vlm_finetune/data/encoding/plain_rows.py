"""Counts the tokens of a chat of texts and images, with the template and the tokenizer and nothing around them."""

from collections.abc import Callable, Hashable
from itertools import compress, starmap
from typing import Any, NamedTuple

from transformers.utils import chat_template_utils

from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.template_date import dated_processor
from vlm_finetune.data.encoding.words import Words
from vlm_finetune.data.row import ImageReference, MediaFile, Role, Row, Text, Turn

PlainTurns = list[tuple[Role, list[Any], bool]]
"""Turns that are cheap to make and to pickle. A part is a text, or a tuple of an image's source, or later its file."""

_REMEMBERED_SIZES = 50_000
_LONGEST_ROW = 100_000  # in characters. Of a longer one, `encode_enough` may tokenize only a part
_CORE = ("transformers", "transformers.utils")


def plain_turns(row: Row) -> PlainTurns | None:
    """None for a row that holds anything more."""
    turns: PlainTurns = []
    for turn in row.turns:
        parts: list[Any] = []
        for part in turn.parts:
            if type(part) is Text:
                parts.append(part.text)
            elif type(part) is ImageReference and part.page is None and turn.role != "assistant":
                parts.append((part.source or "",))
            else:
                return None
        turns.append((turn.role, parts, turn.trained))
    is_chat = all(role in ("system", "user", "assistant") for role, _, _ in turns)
    return turns if is_chat and not (row.accepted or row.rejected or row.columns is not None) else None


def full_row(turns: PlainTurns) -> Row:
    def part(plain: Any) -> Any:
        return plain if isinstance(plain, str) else ImageReference(*plain)

    return Row("", tuple(Turn.of(role, *map(part, parts), trained=trained) for role, parts, trained in turns))


class Counted(NamedTuple):
    tokens: int
    labels: int
    prefix: list[int]
    """The tokens up to the end of the first image."""
    first_image: str
    """Its digest, or nothing."""
    case: Hashable
    """Rows that took the same steps here have the same."""


class _Stub(NamedTuple):
    """An image's text, with one image token for all from its first to its last."""

    text: str
    ids: list[int]
    """What that token stands for."""


class PlainCounter:
    """Each row is really rendered, both times, so a template may do what it likes with a row's text."""

    def __init__(self, encoder: RowEncoder, render: Callable[[list[dict[str, Any]]], str]) -> None:
        self._encoder, self._render, self._images = encoder, render, encoder.image_tokens
        self._tokenizer = encoder.spec.tokenizer.backend_tokenizer
        self._words = Words(self._tokenizer)
        self._bos = encoder.spec.tokenizer.bos_token
        self._stubs: dict[tuple[int, int], _Stub | None] = {}
        self._of_expansion: dict[str, _Stub | None] = {}

    @classmethod
    def of(cls, encoder: RowEncoder) -> "PlainCounter | None":
        """None where a row is more than its template's text, or the tokenizer's own class takes part in encoding."""
        spec, tokenizer = encoder.spec, encoder.spec.tokenizer
        if spec.is_seq2seq or spec.family.has_prefix:
            return None
        if not hasattr(tokenizer, "backend_tokenizer") or _overrides(tokenizer, "encode", "__call__"):
            return None
        tokenizer("a")  # each call sets its backend's truncation and padding, and this one to none
        # No public function gives transformers' sandboxed template, and its wrappers cost five times the rendering.
        compiled = getattr(chat_template_utils, "_compile_jinja_template", None)
        processor = dated_processor(spec)
        if not (compiled and isinstance(processor.chat_template, str)) or _overrides(processor, "chat", "conv"):
            return cls(encoder, lambda messages: processor.apply_chat_template(messages, tokenize=False))
        template = compiled(processor.chat_template)
        names = {**template.globals, **tokenizer.special_tokens_map}
        names |= {"tools": None, "documents": None, "add_generation_prompt": False}

        def render(messages: list[dict[str, Any]]) -> str:
            return "".join(template.root_render_func(template.new_context(names | {"messages": messages}, shared=True)))

        return cls(encoder, render)

    def count(self, turns: PlainTurns) -> Counted | None:
        """What `RowEncoder.encode` would give, or None where only that can tell."""
        try:
            return self._count(turns)
        except Exception:  # a template is a program. Encoded in full, the row fails with the right message
            return None

    def _count(self, turns: PlainTurns) -> Counted | None:
        tokens, markers = self._images, self._images.marker_ids if self._images else frozenset()
        images, size = [part for _, parts, _ in turns for part in parts if type(part) is not str], 0
        if len(images) > 1 and self._encoder.spec.family.shrinks_several_images:
            return None
        for role, parts, trained in turns:
            text = "".join([part for part in parts if type(part) is str])
            size += len(text) + 32 * (1 + len(parts))
            if size > _LONGEST_ROW or (role == "assistant" and ("think>" in text or (trained and not text.strip()))):
                return None
            if tokens:
                tokens.refuse_typed_markers(text)
        text, answers = self._encoder.chat.render_plain(turns, self._render)
        head, *tails = text.split(tokens.placeholder) if tokens else [text]
        if not answers or len(tails) != len(images):
            return None
        specials = tokens is not None and not (self._bos and text.startswith(self._bos))
        text, shown = head, []
        for image, tail in zip(images, tails, strict=True):
            if not tokens or image.is_scalable or (stub := self._stub(image)) is None:
                return None
            at, growth = len(text), len(stub.text) - len(tokens.placeholder)
            answers = [(start + growth, end + growth) if start > at else (start, end) for start, end in answers]
            shown.append((at, stub))
            text += stub.text + tail
        encoded = self._words.tokenize(text, specials)
        ids, everything = encoded.ids, self._encoder.train_on == "all"
        labels = [everything] * len(ids)
        for places in starmap(encoded.touching, answers):
            labels[places.start : places.stop] = [True] * len(places)
        length, prefix = len(ids), list[int]()
        for at, stub in shown:
            inside = encoded.touching(at, at + len(stub.text))
            place = ids.index(stub.ids[0], inside.start, inside.stop)
            labels[inside.start : inside.stop] = [False] * len(inside)
            length += len(stub.ids) - 1
            prefix = prefix or ids[:place] + stub.ids + ids[place + 1 : inside.stop]
        labels[0] = False
        taught = list(compress(ids, labels))
        if not markers.isdisjoint(taught):
            taught = [token for token in taught if token not in markers]
        case = turns[0][0], min(len(turns), 4), *[(stub.text, len(stub.ids)) for _, stub in shown[:1]], len(shown) > 1
        return Counted(length, len(taught), prefix, images[0].digest if images else "", case)

    def _stub(self, image: MediaFile) -> _Stub | None:
        if (size := (image.width, image.height)) not in self._stubs:
            if len(self._stubs) >= _REMEMBERED_SIZES:
                self._stubs.clear()
            if (expansion := self._encoder.expansion(image)) not in self._of_expansion:
                self._of_expansion[expansion] = self._shortened(expansion)
            self._stubs[size] = self._of_expansion[expansion]
        return self._stubs[size]

    def _shortened(self, expansion: str) -> _Stub | None:
        """The tokenizer cuts a text at its added tokens first, so what lies between two depends on nothing else."""
        number = self._encoder.spec.image_token_id
        token = self._tokenizer.get_added_tokens_decoder().get(number)
        if token is None or token.single_word or token.content not in expansion:
            return None
        before, after = expansion.partition(token.content)[0], expansion.rpartition(token.content)[2]
        whole, short = (
            self._encoder.spec.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            for text in (expansion, before + token.content + after)
        )
        if short.count(number) != 1 or whole.count(number) != expansion.count(token.content):
            return None
        place = short.index(number)
        ids = whole[place : len(whole) - len(short) + place + 1]
        is_same = short[:place] + ids + short[place + 1 :] == whole
        return _Stub(before + token.content + after, ids) if is_same else None


def _overrides(instance: object, *words: str) -> bool:
    """Whether a class of one model, and not of transformers' core, has a method with one of these in its name."""
    own = (each for each in type(instance).__mro__[:-1] if each.__module__.rpartition(".")[0] not in _CORE)
    return any(word in name and callable(value) for each in own for name, value in vars(each).items() for word in words)
