"""Runs the models in one thread of their own, and passes requests and answers between it and the event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vlm_finetune.commands.serve.models import TunedModel
from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.row import Row
from vlm_finetune.engine.generation.generator import Event, Sampling

Result = TypeVar("Result")

_RELEASE_SECONDS = 0.25
"""How long a request that ends early waits for the model to drop it. The model may be in a long pass."""


@dataclass(eq=False)
class Job:
    """Represents a prepared request, with the queue that gets its answer."""

    model: TunedModel
    row: Row
    prompt: EncodedRow
    sampling: Sampling
    events: asyncio.Queue[Event]
    ticket: int | None = None
    is_wanted: bool = True
    released: asyncio.Event = field(default_factory=asyncio.Event)


class ModelThread:
    """Runs the models in one thread. No other thread uses them.

    Jobs come and go between two decoding steps, so a new request joins the batch that is already running.

    A job for a model that is not loaded waits until the running jobs are done, and later jobs wait behind it. Then
    `load` is called for its model.
    """

    def __init__(self, load: Callable[[TunedModel], Awaitable[None]]) -> None:
        self._load = load
        self.executor = ThreadPoolExecutor(1, "model")
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._active: TunedModel | None = None
        self._activation = ExitStack()
        self._driver: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def answering(self, job: Job) -> AsyncIterator[None]:
        """Send the job's answer to its queue. Leaving the block early cancels the job."""
        self._waiting.append(job)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            yield
        finally:
            job.is_wanted = False
            if job in self._waiting:
                self._waiting.remove(job)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(job.released.wait(), _RELEASE_SECONDS)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function in the model's thread, and return its result."""
        return await asyncio.get_running_loop().run_in_executor(self.executor, function, *arguments)

    async def _drive(self) -> None:
        """Submit new jobs, cancel unwanted jobs and run a decoding step, until no job is left."""
        while self._waiting or self._running:
            if not (self._running or self._waiting[0].model.is_loaded):
                await self._give_turn_to(self._waiting[0].model)
            # Jobs that arrive meanwhile wait for the next turn. Otherwise the batch might never advance.
            for _ in range(len(self._waiting)):
                if self._waiting and self._waiting[0].model.is_loaded:
                    await self._submit(self._waiting.pop(0))
            for job in [job for job in self._running if not job.is_wanted]:
                await self.run(job.model.cancel, job.ticket)
                self._release(job)
            for model in dict.fromkeys(job.model for job in self._running):
                await self._advance(model)
            if not self._running:
                await self.run(self._activate, None)

    async def _give_turn_to(self, model: TunedModel) -> None:
        """Load a model, and move all its jobs to the front. If loading fails, they get the error."""
        try:
            await self._load(model)
        except Exception as error:
            for job in [job for job in self._waiting if job.model is model]:
                self._waiting.remove(job)
                job.events.put_nowait(Event(-1, error=error))
                job.released.set()
        self._waiting.sort(key=lambda job: job.model is not model)

    async def _submit(self, job: Job) -> None:
        """Hand a job to its model. If the model refuses it, send the error to the job's queue."""
        self._running.append(job)
        try:
            job.ticket = await self.run(job.model.submit, job.row, job.sampling, job.prompt)
        except Exception as error:
            job.events.put_nowait(Event(-1, error=error))
            self._release(job)

    async def _advance(self, model: TunedModel) -> None:
        """Run one decoding step of a model, and send each event to the queue of its job."""
        jobs = {job.ticket: job for job in self._running if job.model is model and job.ticket is not None}
        try:
            events = await self.run(self._step, model)
        except Exception as error:  # such as a lack of memory: this batch fails, and the server goes on
            events = [Event(ticket, error=error) for ticket in jobs]
            for ticket in jobs:
                self.executor.submit(model.cancel, ticket)
        for event in events:
            job = jobs.get(event.ticket)
            if job:
                job.events.put_nowait(event)
                if event.generation or event.error:
                    self._release(job)

    def _step(self, model: TunedModel) -> list[Event]:
        self._activate(model)
        return model.advance()

    def _activate(self, model: TunedModel | None) -> None:
        """Change the active model. That takes as long as a token, so a model stays active between its steps."""
        if model is not self._active:
            self._active = None
            self._activation.close()
            if model:
                self._activation.enter_context(model.active())
            self._active = model

    def close(self) -> None:
        """End the thread."""
        self.executor.submit(self._activate, None)
        self.executor.shutdown()

    def _release(self, job: Job) -> None:
        """Forget a job that has ended, and wake its request if that is waiting for this."""
        self._running.remove(job)
        job.released.set()
