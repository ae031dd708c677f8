"""Defines a server's two models, the names by which a request chooses one, and their cache of image features."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from vlm_finetune.commands.serve.replies import Refusal
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.row import Row
from vlm_finetune.engine.generation.generator import Event, Generator, Sampling
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import adapts_vision
from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.models.devices import free_memory
from vlm_finetune.models.families import Features
from vlm_finetune.models.lora import adapter_switches_off
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_base_network, open_network
from vlm_finetune.utils.errors import UserError

BASE = "base"
_WORDS_FOR_BASE = {"base", "basemodel", "baseline", "untuned", "original", "pretrained"}
_HUB_CACHE = re.compile(r"models--(?:.*--)?(.+)/snapshots/\w+$")
CAP_BYTES = 2**30
"""The most memory that the features of recent images may take."""


class TunedModel:
    """Runs the tuned model for the model thread: `submit` a request, then `advance` until it is done.

    If the base model has weights of its own, the two take turns in memory, through `unload` and `load`.
    """

    def __init__(self, answerer: RunAnswerer, name: str) -> None:
        self.answerer, self.name = answerer, name
        self.is_loaded = False
        self.network: Network
        """While the model is not loaded, this network can only say how to prepare a request."""
        self._rewritten: dict[int, tuple[Row, Sampling]] = {}
        """The requests, by ticket, whose answers post-processing may change. They are sent only when complete."""

    def start(self) -> None:
        """Load the weights, turn the fast path on, and keep image features in memory."""
        self._files_at_start = self._file_states()
        self.answerer.run.encoder.meets_clips = True  # any request may bring a video clip
        self.answerer.speed_up()
        network = self.answerer.network
        network.images.cut = None  # the weights never change here, so the small, final features are kept
        network.images.store, network.images.encoded = RecentFeatures(), 0
        self._use(network)

    def unload(self) -> None:
        """Free the weights. No request to this model may be running."""
        self.is_loaded = False
        for parameter in self.network.parameters():
            parameter.data = parameter.data.new_empty(0)
        free_memory()

    def load(self) -> None:
        """Read the weights from their files. The fast path and the features in memory stay the same."""
        network = self._open()
        network.path, network.images.store = self.network.path, self.network.images.store
        self._use(network)

    def require_same_files(self) -> None:
        """Raise a `UserError` if loading the run again would not give the weights that the server started with."""
        if self._file_states() != self._files_at_start:
            raise UserError(f"The weights in {self.answerer.run.folder.path} have changed. Restart the server.")

    def _open(self) -> Network:
        self.require_same_files()
        return open_network(self.answerer.run)

    def _file_states(self) -> dict[Path, tuple[int, int]]:
        run = self.answerer.run
        folder = run.result if run.step is None else run.folder.checkpoint(run.step)
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.glob("*.safetensors")}

    def _use(self, network: Network) -> None:
        self.generator = Generator(network, batch_size=self.answerer.run.settings.evaluation.batch_size)
        self.network, self.is_loaded = network, True

    def submit(self, row: Row, sampling: Sampling, prompt: EncodedRow) -> int:
        """Queue a request whose prompt is already encoded, and return its ticket."""
        ticket = self.generator.submit(row, sampling, prompt)
        if self.answerer.postprocessor.rewrites(row, sampling):
            self._rewritten[ticket] = row, sampling
        return ticket

    def advance(self) -> list[Event]:
        """Run one decoding step, and return the post-processed events of the requests. Call it inside `active`."""
        return list(map(self._postprocess, self.generator.advance()))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the network answer as this model inside the block. Only one model may be active at a time."""
        with self._weights(), self.generator.answering():
            yield

    def cancel(self, ticket: int) -> None:
        self.generator.cancel(ticket)
        self._rewritten.pop(ticket, None)

    def _postprocess(self, event: Event) -> Event:
        """Post-process a finished answer. If that may change an answer, its text is kept back until it is finished."""
        if event.ticket not in self._rewritten:
            return event
        if not (event.generation or event.error):
            return Event(event.ticket)
        row, sampling = self._rewritten.pop(event.ticket)
        answer = event.generation and self.answerer.postprocessor.apply(row, sampling, event.generation)
        return replace(event, text=answer.text if answer else "", generation=answer)

    def _weights(self) -> AbstractContextManager[object]:
        """Return a context in which the network has this model's weights."""
        return nullcontext()


class UntunedModel(TunedModel):
    """Represents the base model.

    It is the tuned model with its adapter switched off, or else a second set of weights.
    """

    def __init__(self, answerer: RunAnswerer) -> None:
        super().__init__(answerer, BASE)
        self.shares_weights = adapter_switches_off(answerer.run.settings)

    def start(self) -> None:
        """Make the base model's network, without reading any weights. The tuned model must be started first."""
        run, tuned = self.answerer.run, self.answerer.network
        self.network = Network(tuned.model, run.encoder, tuned.dtype, run.settings.model.attn_implementation)
        self.network.path, self.network.images.store = tuned.path, RecentFeatures()
        if self.shares_weights:
            if not adapts_vision(tuned.base):
                self.network.images = tuned.images
            self._use(self.network)

    def _open(self) -> Network:
        return open_base_network(self.answerer.run)

    def _weights(self) -> AbstractContextManager[object]:
        return self.answerer.network.model.disable_adapter() if self.shares_weights else nullcontext()


class Catalogue:
    """Contains the models that a server offers: `tuned`, and `base` if the base model is known and wanted."""

    def __init__(self, answerer: RunAnswerer, offers_base: bool) -> None:
        run = answerer.run
        knows_base = not (run.is_bare and run.is_full) or "model" in run.flags
        self._base_ids = _base_ids(run) if knows_base else set()
        self._base_names = _WORDS_FOR_BASE | set(filter(None, map(_simplified, self._base_ids)))
        self._folder_name = run.folder.path.resolve().name
        is_taken = self._folder_name.casefold() == BASE or self._folder_name in self._base_ids
        self.tuned = TunedModel(answerer, "tuned" if is_taken else self._folder_name)
        self.base = UntunedModel(answerer) if knows_base and offers_base else None
        self._why_no_base = (
            "This server does not offer the base model. Start it without --no-base."
            if knows_base
            else "The folder does not say which model it was tuned from. Start the server with that as --model."
        )

    def start(self) -> None:
        """Load the tuned model, and get both models ready for requests."""
        self.tuned.start()
        if self.base:
            self.base.start()

    def switch_to(self, model: TunedModel) -> None:
        """Load a model that is not loaded, in place of the other one."""
        self.tuned.require_same_files()  # now, while the tuned model can still be kept
        for other in (self.tuned, self.base):
            if other and other.is_loaded:
                other.unload()
        model.load()

    def find(self, name: str) -> TunedModel:
        """Return the model that a request names.

        Any name for the base model gives that model or a `Refusal`, and never the tuned one. Every other name gives the
        tuned model.
        """
        if name == self.tuned.name:
            return self.tuned
        if name == self._folder_name and name != BASE:
            message = f"The name {name} could mean the run or its base model. Ask for tuned or for base."
            raise Refusal(400, message, "model_not_found", "model")
        if _simplified(name) not in self._base_names:
            return self.tuned
        if self.base is None:
            raise Refusal(404, self._why_no_base, "model_not_found", "model")
        return self.base

    def described(self) -> dict[str, dict[str, Any]]:
        """Return what `/v1/models` says about each model, by the model's name."""
        data = self.tuned.answerer.run.settings.data
        shared = {"prompt": data.prompt, "prompt_first": data.prompt_first}
        models = (model for model in (self.tuned, self.base) if model)
        return {model.name: {"id": model.name, "loaded": model.is_loaded, **shared} for model in models}


def _base_ids(run: SavedRun) -> set[str]:
    """Return the Hub ids and paths of the base model: where it is now, and where it was in training."""
    names = {run.settings.model.name}
    if not run.is_bare:
        names.add(saved_settings(run.folder.recipe).model.name)
    return names | {Path(name).resolve().as_posix() for name in names if Path(name).exists()}


def _simplified(name: str) -> str:
    """Return a model's name without its owner or folder, its revision or tag, its case and its punctuation."""
    name = name[-1000:].strip().replace("\\", "/").rstrip("/")
    in_cache = _HUB_CACHE.search(name)
    last = in_cache[1] if in_cache else name.rpartition("/")[2]
    return re.sub(r"[@:].*|[\W_]", "", last).casefold()


class _Entry(dict[str, Tensor]):
    """Contains the features of one image.

    A subclass of `dict` is needed, because a plain one cannot have a weak reference.
    """


class RecentFeatures(FeatureStore):
    """Keeps the features of the most recently used images in memory. Any thread may use it.

    The store on disk does not suit a server: it would keep what clients send, and once full it takes nothing new.
    Features that were evicted are still found while a waiting request refers to them.
    """

    def __init__(self, cap_bytes: int = CAP_BYTES) -> None:
        self.cap_bytes, self.is_full = cap_bytes, False
        self._recent: dict[str, _Entry] = {}
        self._alive = WeakValueDictionary[str, _Entry]()
        self._used = 0
        self._lock = RLock()

    def get(self, digest: str) -> Features | None:
        """Return an image's features and mark them as recently used, or return None if they are not in memory."""
        with self._lock:
            if digest in self._recent:
                self._recent[digest] = self._recent.pop(digest)  # the most recently used entry is last
            return self._alive.get(digest)

    def put(self, digest: str, features: Features) -> None:
        """Store an image's features, and evict the least recently used ones until the store fits its cap."""
        with self._lock:
            if self.get(digest) is None:
                # The tensors are copied, because a view would keep its whole batch in memory.
                copied = _Entry({name: tensor.detach().to("cpu", copy=True) for name, tensor in features.items()})
                self._recent[digest] = self._alive[digest] = copied
                self._used += _size(features)
            while self._used > self.cap_bytes:
                self._used -= _size(self._recent.pop(next(iter(self._recent))))


def _size(features: Features) -> int:
    """Return the size of an image's features in bytes."""
    return sum(tensor.nbytes for tensor in features.values())
