"""Turns a request into tokens and pixels. This runs outside the model's thread, so that other requests do not wait."""

import asyncio
import pickle
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cached_property
from math import prod

from vlm_finetune.commands.serve.limits import check_media
from vlm_finetune.commands.serve.media import RequestMedia
from vlm_finetune.commands.serve.models import TunedModel
from vlm_finetune.commands.serve.worker import Worker
from vlm_finetune.data.collate import PreparedRow, StockCollator
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.image_tokens import is_among_others
from vlm_finetune.data.index.image_finder import find_images
from vlm_finetune.data.row import Row, VideoFile
from vlm_finetune.data.sources import Record
from vlm_finetune.engine.network import Network
from vlm_finetune.runs.answerer import checked_prompt

MEDIA_AT_A_TIME = 8
TEXTS_AT_A_TIME = 2
"""Requests without media have their own preparers, so they never wait for another request's slow file."""
SHARED_BATCH_PIXELS = 16_000_000
"""The stock path resizes a whole batch in the model's thread. A request with more pixels is a batch of its own."""

Questions = Callable[[Row], list[Row]]
"""Takes a request's row, and returns the rows to answer. All of them show the same media."""
Prepared = list[tuple[Row, EncodedRow]]


class Preparer:
    """Prepares one request at a time. It has its own encoder, since a tokenizer cannot be shared between threads."""

    def __init__(self, pickled_encoder: bytes, max_megapixels: float) -> None:
        self._pickled_encoder, self._max_megapixels = pickled_encoder, max_megapixels
        self.worker = Worker()

    @cached_property
    def _encoder(self) -> RowEncoder:
        return pickle.loads(self._pickled_encoder)

    def prepare(self, row: Row, questions: Questions, model: TunedModel, abandoned: threading.Event) -> Prepared:
        """Return each question with its files inspected, and its prompt with the pixels or features of its media."""
        encoder = self._encoder
        if not row.references:
            return [(asked, checked_prompt(asked, encoder)) for asked in questions(row)]
        settings = model.answerer.run.settings.data
        with RequestMedia.opened(settings, self.worker, self._max_megapixels, abandoned) as media:
            row = find_images(Record(row.location, {}), row, media)
            sized = row.with_images(encoder.image_tokens.at_budget) if encoder.image_tokens else row
            check_media(sized.images, self._max_megapixels)
            model.answerer.postprocessor.check(row)
            rows = questions(row)
            prompts = [checked_prompt(asked, encoder) for asked in rows]
            loaded = self._with_media(prompts[0], media, model.network)
            return [(asked, replace(loaded, **vars(prompt))) for asked, prompt in zip(rows, prompts, strict=True)]

    def _with_media(self, prompt: EncodedRow, media: RequestMedia, network: Network) -> PreparedRow:
        """Add to the prompt, for each image or clip, its stored features or else what the model needs to encode it."""
        encoder, dtype = self._encoder, network.dtype
        assert encoder.image_tokens is not None
        is_stock = not network.path.decodes and isinstance(network.prompt_collator(), StockCollator)
        store = None if is_stock else network.images.store
        prepared = PreparedRow(**vars(prompt))
        for digest, image in {image.digest: image for image in prompt.images}.items():
            features = store.get(digest) if store else None
            if features:
                prepared.features[digest] = features
            elif isinstance(image, VideoFile):
                assert encoder.video_tokens is not None
                prepared.pixels[digest] = encoder.video_tokens.pixels(image, media.frames(image), dtype)
            elif is_stock:
                prepared.pictures[digest] = media.picture(image)
            else:
                prepared.pixels[digest] = encoder.image_tokens.pixels(
                    media.picture(image), dtype, is_among_others(image)
                )
        sizes = [(image.width, image.height) for image in prompt.images]
        pixels = sum(max(prod(size), prod(encoder.image_tokens.fitted_size(*size))) for size in sizes)
        if is_stock and pixels > SHARED_BATCH_PIXELS:
            alone = StockCollator(encoder, dtype, "left")([prepared])
            return replace(prepared, batch=replace(alone, rows=[prompt]))
        return prepared


class PreparerPool:
    """Gives each request a free preparer, and a thread to run it in."""

    def __init__(self, size: int, pickled_encoder: bytes, max_megapixels: float) -> None:
        self._all = [Preparer(pickled_encoder, max_megapixels) for _ in range(size)]
        self._threads = ThreadPoolExecutor(size, "prepare")
        # The preparer that was used last is used next, so the others start no process until requests overlap.
        self._free = asyncio.LifoQueue[Preparer]()
        for preparer in self._all:
            self._free.put_nowait(preparer)

    async def prepare(self, row: Row, questions: Questions, model: TunedModel) -> Prepared:
        """Turn a row into tokens and pixels, with a free `Preparer`.

        Cancelling this kills the process that is reading the request's media.
        """
        preparer, abandoned = await self._free.get(), threading.Event()
        work = asyncio.get_running_loop().run_in_executor(
            self._threads, preparer.prepare, row, questions, model, abandoned
        )

        def release(_: object) -> None:
            work.exception()  # without this call, asyncio would log the error of an abandoned request
            if abandoned.is_set():
                preparer.worker.close()  # the next request must not find a process that is dying
            self._free.put_nowait(preparer)

        work.add_done_callback(release)
        try:
            await asyncio.wait([work])
        finally:
            if not work.done():
                abandoned.set()
                preparer.worker.kill()
        return work.result()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Wait until no request is being prepared, and let none start until the block ends."""
        async with AsyncExitStack() as stack:
            for _ in self._all:
                stack.callback(self._free.put_nowait, await self._free.get())
            yield

    def close(self) -> None:
        """End the threads and the preparers' child processes."""
        self._threads.shutdown()
        for preparer in self._all:
            preparer.worker.close()
