"""The two models that a server offers: the tuned one, and the one that it was tuned from."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

from vlm_finetune.commands.serve.recent_features import RecentFeatures
from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.row import Row
from vlm_finetune.engine.generation.generator import Event, Generator, Sampling
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import adapts_vision
from vlm_finetune.models.loading import load_base_model
from vlm_finetune.models.lora import adapter_switches_off
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.weights import answering_network

BASE = "base"


class TunedModel:
    def __init__(self, answerer: RunAnswerer, name: str) -> None:
        self.answerer, self.name = answerer, name
        self.is_loaded = False
        self.network: Network
        self._rewritten: dict[int, tuple[Row, Sampling]] = {}
        """The tickets whose answers are given out only when they are whole."""

    def load(self) -> None:
        self.answerer.run.encoder.meets_clips = True  # any request may bring one
        self.answerer.speed_up()
        self.network = self.answerer.network
        self.network.images.store, self.network.images.encoded = RecentFeatures(), 0
        self.is_loaded = True

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.network, batch_size=self.answerer.run.settings.evaluation.batch_size)

    def submit(self, row: Row, sampling: Sampling, prompt: EncodedRow) -> int:
        ticket = self.generator.submit(row, sampling, prompt)
        if self.answerer.postprocessor.rewrites(row, sampling):
            self._rewritten[ticket] = row, sampling
        return ticket

    def advance(self) -> list[Event]:
        with self._weights():
            return list(map(self._for_user, self.generator.advance()))

    def cancel(self, ticket: int) -> None:
        self.generator.cancel(ticket)
        self._rewritten.pop(ticket, None)

    def _for_user(self, event: Event) -> Event:
        if event.ticket not in self._rewritten:
            return event
        if not (event.generation or event.error):
            return Event(event.ticket)
        row, sampling = self._rewritten.pop(event.ticket)
        answer = event.generation and self.answerer.postprocessor.apply(row, sampling, event.generation)
        return replace(event, text=answer.text if answer else "", generation=answer)

    def _weights(self) -> AbstractContextManager[object]:
        return nullcontext()


class UntunedModel(TunedModel):
    """The tuned model with its adapter switched off, or where that is not possible, a second set of weights."""

    def __init__(self, answerer: RunAnswerer) -> None:
        super().__init__(answerer, BASE)
        self.shares_weights = adapter_switches_off(answerer.run.settings)

    def load(self) -> None:
        run, tuned = self.answerer.run, self.answerer.network
        if self.shares_weights:
            network = Network(tuned.model, run.encoder, tuned.dtype, run.settings.model.attn_implementation)
        else:
            weights = load_base_model(run.base_spec, run.settings.model, tuned.dtype, run.device)
            network = answering_network(weights, run, tuned.dtype)
        network.path, network.images.store = tuned.path, RecentFeatures()
        if self.shares_weights and not adapts_vision(tuned.base):
            network.images = tuned.images
        self.network, self.is_loaded = network, True

    def _weights(self) -> AbstractContextManager[object]:
        return self.answerer.network.model.disable_adapter() if self.shares_weights else nullcontext()
