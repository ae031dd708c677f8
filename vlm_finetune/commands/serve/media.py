"""Opens and decodes the media of one request, in a worker process and within the request's limits."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from PIL import Image

from vlm_finetune.commands.serve import limits
from vlm_finetune.commands.serve.worker import Worker, WorkerEnded
from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.index.image_finder import MediaFinder, save_embedded
from vlm_finetune.data.media.clips import load_frames, load_picture
from vlm_finetune.data.media.images import TooManyPixels
from vlm_finetune.data.media.pages import MAX_FILE_PAGES, inspect_pages, without_fragment
from vlm_finetune.data.media.urls import fetch
from vlm_finetune.data.media.videos import inspect_video
from vlm_finetune.data.row import BadRow, MediaFile, VideoFile, VideoReference

Result = TypeVar("Result")


class Abandoned(Exception):
    """Raised when nobody waits for the request any more."""


class RequestMedia(MediaFinder):
    """Finds a request's files as `MediaFinder` finds a row's, and decodes them. Use it through `opened`."""

    def __init__(
        self, settings: DataSettings, folder: Path, worker: Worker, max_megapixels: float, abandoned: threading.Event
    ) -> None:
        super().__init__(settings, folder)
        self._folder, self._worker, self._abandoned = folder, worker, abandoned
        self._max_megapixels = max_megapixels
        self._found: list[MediaFile] = []
        self._deadline = time.monotonic() + limits.MEDIA_SECONDS

    @classmethod
    @contextmanager
    def opened(
        cls, settings: DataSettings, worker: Worker, max_megapixels: float, abandoned: threading.Event
    ) -> Iterator["RequestMedia"]:
        """Yield a finder whose files are in a temporary folder until the block ends. No error names that folder."""
        with TemporaryDirectory(prefix="vlm-finetune-") as folder:
            try:
                yield cls(settings, Path(folder), worker, max_megapixels, abandoned)
            except TooManyPixels as problem:  # its message names the limit for datasets, which is higher than ours
                raise limits.image_too_large() from problem
            except BadRow as problem:
                raise BadRow(_without_paths(str(problem), folder)) from problem

    def find(self, image: str | bytes, root: Path, page: str | None = None) -> tuple[MediaFile, ...]:
        """Save one image or document of the request, and return its chosen pages. `root` is not used."""
        source, page_in_url = without_fragment(image)
        choice = page_in_url or page or self._settings.page
        files = self._call(inspect_pages, self._save(source), choice, MAX_FILE_PAGES, is_page=True)
        if len(files) > self._settings.max_pages:
            raise BadRow(
                f"it has a document of {len(files):,} pages, and the limit is {self._settings.max_pages:,}. "
                "Choose some by adding #page=1-3 to its URL, or raise the server's --max-pages."
            )
        # A PDF's page has no pixels yet. It is counted once the model's image budget has given it a size.
        self._count(*(file for file in files if not file.is_scalable))
        return files

    def find_video(self, video: VideoReference, root: Path) -> VideoFile:
        """Save one video of the request, and return it with the times of the frames that the model will see."""
        if video.frames:
            return super().find_video(video, root)
        clip = self._call(inspect_video, self._save(video.source or ""), self._settings.video_frames)
        self._count(clip)
        return clip

    def picture(self, image: MediaFile) -> Image.Image:
        """Decode an image, or draw a page of a PDF, in the worker process."""
        return self._call(load_picture, image, is_page=image.is_scalable)

    def frames(self, clip: VideoFile) -> list[Image.Image]:
        """Decode the chosen frames of a clip in the worker process."""
        return self._call(load_frames, clip)

    def _save(self, source: str | bytes) -> Path:
        """Write bytes, a data URI or the contents of a URL to the temporary folder, and return the file's path."""
        if isinstance(source, bytes) or source.startswith("data:"):
            return save_embedded(source, self._folder)
        return self._call(fetch, source.strip(), self._settings, self._folder)

    def _count(self, *files: MediaFile) -> None:
        """Add files to those of the request, and raise `BadRow` if they are now over the limits."""
        self._found += files
        limits.check_media(self._found, self._max_megapixels)

    def _call(self, function: Callable[..., Result], *arguments: Any, is_page: bool = False) -> Result:
        """Run a function in the worker process. Raise `BadRow` if it crashes or takes more time than is left."""
        self._worker.start()
        # This is checked after the start, so that abandoning the request any later kills the new process.
        if self._abandoned.is_set():
            raise Abandoned
        seconds = max(self._deadline - time.monotonic(), 0)
        too_slow = (
            f"its media took over the limit of {limits.MEDIA_SECONDS} seconds to read. Send fewer or smaller ones."
        )
        if is_page and seconds > limits.PAGE_SECONDS:
            seconds = limits.PAGE_SECONDS
            too_slow = f"a page took over the limit of {seconds} seconds to open or draw. Send it as a PNG or a JPEG."
        try:
            return self._worker.call(seconds, function, *arguments)
        except TimeoutError as error:
            raise BadRow(too_slow) from error
        except WorkerEnded as error:
            raise BadRow("one of its files crashed the decoder. Save it again as PNG, JPEG or MP4.") from error


def _without_paths(message: str, folder: str) -> str:
    """Turn `the image /tmp/folder/a.png` into `the image that was sent`, and a bare path into `the file that ...`."""
    path = rf"{re.escape(folder)}\S*\w"
    return re.sub(rf"(?:the (\w+) )?{path}", lambda match: f"the {match[1] or 'file'} that was sent", message)
