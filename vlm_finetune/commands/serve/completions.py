"""Handles each request to `/v1/chat/completions` and `/v1/decisions`, from its admission to its last byte."""

import asyncio
import logging
import pickle
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from vlm_finetune.commands.serve.chat_request import ChatRequest, in_training_order, parsed, trained_with_images_first
from vlm_finetune.commands.serve.decisions import DecisionRequest
from vlm_finetune.commands.serve.model_thread import Job, ModelThread
from vlm_finetune.commands.serve.models import Catalogue, TunedModel
from vlm_finetune.commands.serve.preparation import MEDIA_AT_A_TIME, TEXTS_AT_A_TIME, Prepared, PreparerPool, Questions
from vlm_finetune.commands.serve.replies import Refusal, Reply, event
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.engine.generation.generator import Event, Sampling
from vlm_finetune.runs.weights import check_base
from vlm_finetune.utils.errors import UserError

Result = TypeVar("Result")

BODY_SECONDS = 60
"""The time that a client has to send a request's body. A client that stalls must not keep its slot."""


class Completions:
    """Answers requests for chat completions and for decisions, as an ASGI endpoint.

    Each request has one queue of events. The model's output arrives there, and so does an error if the client leaves or
    the server stops.
    """

    def __init__(
        self, models: Catalogue, default_sampling: Sampling, max_queue: int, max_body_mb: float, max_megapixels: float
    ) -> None:
        run = models.tuned.answerer.run
        self.models, self._settings, self._max_body_mb = models, run.settings, max_body_mb
        self._default_sampling = default_sampling
        self.admitted: set[asyncio.Queue[Event]] = set()
        """The event queue of each request that is under way."""
        self._max_requests = run.settings.evaluation.batch_size + max_queue
        self._images_first = trained_with_images_first(run)
        self._model_names = {run.spec.name, run.settings.model.name}
        self._thread, encoder = ModelThread(self._load), pickle.dumps(run.encoder)
        self._for_media = PreparerPool(MEDIA_AT_A_TIME, encoder, max_megapixels)
        self._for_text = PreparerPool(TEXTS_AT_A_TIME, encoder, max_megapixels)
        self._base_download: asyncio.Task[None] | None = None
        self._base_has_failed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._admit() as events:
                response = await self._answer(Request(scope, receive), send, events)
        except Exception as error:
            response = self._refusal(error).response()
        if response:  # it is sent only now, so that the client's next request finds the slot free
            await response(scope, receive, send)

    def abandon(self) -> None:
        """End every request that is under way with the error 503, because the server is stopping."""
        for events in self.admitted:
            events.put_nowait(Event(-1, error=Refusal(503, "The server is shutting down.")))

    def close(self) -> None:
        """End the threads and the child processes."""
        self._for_media.close()
        self._for_text.close()
        self._thread.close()

    @contextmanager
    def _admit(self) -> Iterator[asyncio.Queue[Event]]:
        """Take one of the server's slots for the block, and yield the request's queue. Raise 429 if none is free."""
        if len(self.admitted) >= self._max_requests:
            message = f"The server is busy with {self._max_requests} requests. Try again, or raise its --max-queue."
            raise Refusal(429, message, "rate_limit_exceeded")
        events = asyncio.Queue[Event]()
        self.admitted.add(events)
        try:
            yield events
        finally:
            self.admitted.remove(events)

    async def _answer(self, http: Request, send: Send, events: asyncio.Queue[Event]) -> Response | None:
        """Return the response to a request, or None after sending it as a stream."""
        body = await _unless_interrupted(self._body(http), events)
        watch = asyncio.create_task(_watch_for_disconnect(http.receive, events))
        try:
            if http.url.path.endswith("/decisions"):
                return await self._decide(body, events)
            request, job = await _unless_interrupted(self._prepare(body, events), events)
            reply = Reply(job.model.name, self._settings.evaluation.confidence)
            async with self._thread.answering(job):
                latest = await _next_event(events)  # before a stream's headers, so that an early failure has its status
                if request.changes_calls:
                    answer = request.with_calls_as_asked(await _whole_answer(latest, events))
                    latest = Event(latest.ticket, answer.text, answer)
                if request.stream:
                    pieces = self._stream(latest, events, reply, request.stream_options.include_usage)
                    stream = StreamingResponse(pieces, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
                    await stream.stream_response(send)
                    return None
                return JSONResponse(reply.whole(await _whole_answer(latest, events)))
        finally:
            watch.cancel()

    async def _decide(self, body: bytes, events: asyncio.Queue[Event]) -> Response:
        """Return the response to a request for decisions. Each question is a job, and they share a prefix tree."""
        request = await _unless_interrupted(asyncio.to_thread(parsed, DecisionRequest, body), events)
        row = await _unless_interrupted(asyncio.to_thread(request.row, self._settings.data), events)
        model = self.models.find(request.model)
        questions = partial(request.rows, settings=self._settings.data, images_first=self._images_first)
        prepared = await _unless_interrupted(self._encode(row, questions, model), events)
        jobs = [
            Job(model, asked, prompt, Sampling(1, choices=question.choices), events)
            for (asked, prompt), question in zip(prepared, request.questions, strict=True)
        ]
        answers: dict[int | None, Generation] = {}
        async with AsyncExitStack() as stack:
            for job in jobs:
                await stack.enter_async_context(self._thread.answering(job))
            while len(answers) < len(jobs):
                latest = await _next_event(events)
                if latest.generation:
                    answers[latest.ticket] = latest.generation
        return JSONResponse(request.reply(model.name, [answers[job.ticket] for job in jobs]))

    async def _prepare(self, body: bytes, events: asyncio.Queue[Event]) -> tuple[ChatRequest, Job]:
        """Parse a request for a chat completion, and encode its prompt and its media."""
        request, row = await asyncio.to_thread(self._read, body)
        model = self.models.find(request.model)
        sampling = request.sampling(self._default_sampling)
        ((row, prompt),) = await self._encode(row, lambda found: [found], model)
        return request, Job(model, row, prompt, sampling, events)

    async def _encode(self, row: Row, questions: Questions, model: TunedModel) -> Prepared:
        """Download the base model if it is needed, and encode the prompts and the media of a request."""
        if model is self.models.base and not model.is_loaded:
            self._base_download = self._base_download or asyncio.create_task(self._download_base(model))
            await asyncio.shield(self._base_download)
            if self._base_has_failed:
                raise self._not_loaded(model)
        pool = self._for_media if row.references else self._for_text
        return await pool.prepare(row, questions, model)

    def _read(self, body: bytes) -> tuple[ChatRequest, Row]:
        """Parse a request's body, and return the request and its row."""
        request = parsed(ChatRequest, body)
        return request, in_training_order(request.row(self._settings.data), self._images_first)

    async def _download_base(self, base: TunedModel) -> None:
        """Fetch and check the base model's files, while the tuned model goes on answering."""
        with suppress(Refusal), self._loading(base):
            await asyncio.to_thread(check_base, base.answerer.run)

    async def _load(self, model: TunedModel) -> None:
        """Load a model in place of the other one, in the model's thread."""
        with self._loading(model):
            # transformers changes the default dtype of the whole process while it loads, so no other work may run.
            async with self._for_media.paused():
                await self._thread.run(self.models.switch_to, model)

    @contextmanager
    def _loading(self, model: TunedModel) -> Iterator[None]:
        """Log a failure inside the block, and raise a `Refusal` for it. The base model is then not tried again."""
        try:
            yield
        except Exception as error:
            self._base_has_failed |= model is self.models.base
            trace = None if isinstance(error, UserError) else error
            logging.getLogger(__name__).error("The model %s could not be loaded: %s", model.name, error, exc_info=trace)
            raise self._not_loaded(model) from error

    def _not_loaded(self, model: TunedModel) -> Refusal:
        which = "base" if model is self.models.base else "tuned"
        return Refusal(500, f"The {which} model could not be loaded. The server's log has the cause.", param="model")

    async def _body(self, http: Request) -> bytes:
        """Read a request's body. Raise a `Refusal` if it is too large or arrives too slowly."""
        limit, body = self._max_body_mb * 10**6, bytearray()
        message = f"The request is over the limit of {self._max_body_mb:g} MB. Scale its images down."
        too_large = Refusal(413, f"{message} The server's --max-body-mb sets the limit.", "request_too_large")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in http.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
        except TimeoutError as error:
            raise Refusal(408, f"The request did not arrive within {BODY_SECONDS} seconds.") from error
        return bytes(body)

    async def _stream(
        self, latest: Event, events: asyncio.Queue[Event], reply: Reply, with_usage: bool
    ) -> AsyncIterator[str]:
        """Yield the server-sent events of a streamed answer. `latest` is its first event, which has already arrived."""
        yield reply.piece(role="assistant", content="")
        while True:
            if latest.text:
                yield reply.piece(content=latest.text)
            if latest.generation:
                break
            latest = await events.get()
            if latest.error:
                yield event(self._refusal(latest.error).body())
                return
        yield reply.ending(latest.generation, with_usage)

    def _refusal(self, error: Exception) -> Refusal:
        """Return the response for an error, and log the error if it is the server's own fault."""
        if isinstance(error, ClientDisconnect):
            return Refusal(400, "The client has left.")
        refusal = Refusal.of(error, self._model_names)
        if refusal.status == 500 and refusal is not error:
            logging.getLogger(__name__).error("A request failed.", exc_info=error)
        return refusal


async def _unless_interrupted(work: Awaitable[Result], events: asyncio.Queue[Event]) -> Result:
    """Wait for `work` and return its result.

    If the client leaves or the server stops first, cancel it and raise that event's error.
    """
    working, interruption = asyncio.ensure_future(work), asyncio.create_task(events.get())
    try:
        await asyncio.wait([working, interruption], return_when=asyncio.FIRST_COMPLETED)
        error = interruption.result().error if interruption.done() else None
        if error:
            raise error
        return working.result()
    finally:
        working.cancel()
        interruption.cancel()


async def _watch_for_disconnect(receive: Receive, events: asyncio.Queue[Event]) -> None:
    """Wait until the client disconnects, and then put that into the request's queue as an error."""
    await receive()  # after the body, all that can come is the disconnection
    events.put_nowait(Event(-1, error=ClientDisconnect()))


async def _whole_answer(latest: Event, events: asyncio.Queue[Event]) -> Generation:
    """Wait for the end of the answer whose most recent event is `latest`."""
    while not latest.generation:
        latest = await _next_event(events)
    return latest.generation


async def _next_event(events: asyncio.Queue[Event]) -> Event:
    """Return the request's next event, or raise its error."""
    latest = await events.get()
    if latest.error:
        raise latest.error
    return latest
