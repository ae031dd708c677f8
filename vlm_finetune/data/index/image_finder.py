"""Finds the file of an image or a video that the data names by a path, an id, a URL or its bytes."""

import base64
import binascii
import json
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.index.previous import PreviousIndex
from vlm_finetune.data.index.row_json import part_from_json, to_json
from vlm_finetune.data.layouts import Reading
from vlm_finetune.data.media.box_images import with_placed_boxes
from vlm_finetune.data.media.clips import clip_of_stills, require_decodable
from vlm_finetune.data.media.images import (
    content_digest,
    image_errors,
    is_image_name,
    is_pdf_name,
    read_file,
    suffix_of,
)
from vlm_finetune.data.media.pages import inspect_pages, without_fragment
from vlm_finetune.data.media.urls import fetch
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES, evenly_spaced, inspect_video, video_suffix_of
from vlm_finetune.data.row import (
    BadRow,
    ImageReference,
    MediaFile,
    MediaReference,
    Part,
    Row,
    VideoFile,
    VideoReference,
)
from vlm_finetune.data.sources.base import Record, file_stamp
from vlm_finetune.data.sources.image_folder import is_visible
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import write_atomically

REMEMBERED_IMAGES = 50_000
_REMEMBERED_CLIPS = 1000
_SCHEME = re.compile(r"\s*(data(?=:[\w/+.-]*[;,])|[a-z][a-z0-9]+(?=://))", re.IGNORECASE)
_LABEL_STUDIO = re.compile(r"/data/(?:local-files/\?d=|(?=upload/))(.+)")


class ImageFinder:
    """Turns an image as the data names it into a `MediaFile`, which has its path, its size and its digest.

    Results are remembered, since many rows may show one image. With `decodes`, each image is also decoded, to find
    damaged ones. `copies` is the folder into which embedded images are written.
    """

    def __init__(self, settings: DataSettings, cache: Path, decodes: bool = False, copies: Path | None = None) -> None:
        self._settings, self._cache, self._decodes = settings, cache.absolute(), decodes
        self.copies = copies or self._cache / "images"
        self.previous: PreviousIndex | None = None
        self._known: dict[tuple[Path, str | bytes, str | None], tuple[MediaFile, ...]] = {}
        self.stamps: list[str] = []
        """The new lines for stamps.jsonl, one for each file that was looked at, even if it is missing.

        A line has the file's path, its stamp and the chosen pages, and after a tab the images that the file contains.
        The caller empties the list.
        """

    def fresh(self) -> Self:
        """Return a finder for the same folders that remembers nothing, and does not decode."""
        return type(self)(self._settings, self._cache, copies=self.copies)

    def find(self, image: str | bytes, root: Path, page: str | None = None) -> tuple[MediaFile, ...]:
        """Return the image, or the chosen pages of a PDF or a TIFF. A relative path starts from `root`."""
        name = image
        if len(image) > 256:  # Use a digest as the key, so that an embedded image is not kept in memory.
            name = content_digest(image if isinstance(image, bytes) else image.encode(errors="surrogatepass")).encode()
        key = root, name, page
        files = self._known.get(key)
        if files is None:
            if len(self._known) >= REMEMBERED_IMAGES:
                self._known.clear()
            image, page_in_path = without_fragment(image)
            path, page = self._path(image, root), page_in_path or page or self._settings.page
            files = self._known[key] = self._contents(path, f"pages {page}", lambda: self._inspect(path, page))
        return files

    def _inspect(self, path: Path, pages: str | None) -> tuple[MediaFile, ...]:
        """Identify the images in a file, and mark each page with the file that it belongs to."""
        images = inspect_pages(path, pages, self._settings.max_pages)
        if images[0].page is None:
            return images
        with image_errors(path):
            _, document = read_file(path)
        return tuple(replace(image, document=document) for image in images)

    def _contents(self, path: Path, choice: str, inspect: Callable[[], tuple[MediaFile, ...]]) -> tuple[Any, ...]:
        """Return the images in a file and record its stamp.

        `inspect` is called only if the previous scan lacks them.
        """
        stamp = self._stamp(path, choice)
        saved = self.previous.files(stamp) if self.previous else None
        if saved:
            files: tuple[Any, ...] = tuple(map(part_from_json, json.loads(saved)))
        else:
            files = inspect()
            for file in files if self._decodes else ():
                require_decodable(file)
        self.stamps[-1] += "\t" + (saved or to_json(files))
        return files

    def _stamp(self, path: Path, choice: str = "") -> str:
        """Add a line for this file to `stamps`, and return it. `choice` says which of its pages are wanted."""
        self.stamps.append(to_json([str(path), file_stamp(path), choice]))
        return self.stamps[-1]

    def _path(self, image: str | bytes, root: Path) -> Path:
        """Return the local file of an image. A URL is downloaded first, and embedded bytes are written to a file."""
        scheme = _scheme(image)
        if isinstance(image, bytes) or scheme == "data":
            return save_embedded(image, self.copies)  # It gets a file of its own, so that rows stay small.
        if scheme in ("http", "https"):
            return fetch(image.strip(), self._settings, self._cache)
        if scheme == "file":
            address = urlsplit(image.strip())
            return locate(url2pathname(address.netloc + address.path), root)
        if scheme:
            raise BadRow(f"its image is {image[:200]}, and only http and https can be fetched. Download it first.")
        if len(image) > 4096:
            raise BadRow("its image is too long to be a path. Base64 starts with data:image/png;base64,")
        path = locate(image, root)
        if _label_studio_path(image) and not path.is_file():
            raise BadRow(
                f"its image {image} is an address in Label Studio, and no file is at {path}. Pass --image-root with "
                "Label Studio's media folder, which contains upload/, or with the root of its local files."
            )
        if _is_foreign(image) and is_image_name(image) and not path.is_file():
            raise BadRow(
                f"its image {image} does not exist, and seems to be another machine's path. Pass --image-root with "
                "your copy of one of the folders in that path, under the same name."
            )
        if not is_image_name(path.name):  # The cell is an id. A file that is added to the folder may match it.
            self._stamp(path.parent)
        return path


def save_embedded(image: str | bytes, folder: Path) -> Path:
    """Write the bytes or the data URI of an image or a video into `folder`, and return the file's path."""
    if isinstance(image, str):
        try:
            image = base64.b64decode(re.sub(r"\s", "", image.partition(";base64,")[2]) + "==", validate=False)
        except (binascii.Error, ValueError) as error:
            raise BadRow(f"its data URI is not valid base64: {error}.") from error
    suffix = suffix_of(image) or video_suffix_of(image)
    if suffix is None:
        raise BadRow("the file in it is not an image, a PDF or a video that can be read.")
    path = folder / (content_digest(image) + suffix)
    if not path.is_file() or path.stat().st_size != len(image):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, image)
        except OSError as error:
            raise UserError(f"Cannot write images to {folder}: {error.strerror}.") from error
    return path


def is_relative(image: str | bytes | None) -> bool:
    """Return whether the image is a path that needs an image root, and not a URL, bytes or an absolute path."""
    if not isinstance(image, str) or _scheme(image):
        return False
    return not Path(image.strip()).is_absolute() or bool(_label_studio_path(image)) or _is_foreign(image)


def _is_foreign(image: str) -> bool:
    """Return whether this is an absolute path, of Windows or of Unix, whose folder does not exist on this machine."""
    path = image.strip().replace("\\", "/")
    return bool(re.match(r"/|[A-Za-z]:/", path)) and not os.path.exists(path.rpartition("/")[0] + "/")  # noqa: PTH110


def _label_studio_path(image: str) -> str | None:
    """Return the relative path behind an address at which Label Studio serves a file, or None for other names."""
    match = _LABEL_STUDIO.fullmatch(image.strip())
    return unquote(match[1]).lstrip("/") if match and not os.path.exists(image) else None  # noqa: PTH110


def locate(written: str, root: Path) -> Path:
    """Return the file that a cell names. The file may not exist.

    The name is first tried as it is written. It is then tried without the changes that Windows, macOS or a stray space
    would have made, and last as an id without a suffix.
    """
    path = root / written
    if os.path.exists(path):  # noqa: PTH110  Path.exists raises for a name that is too long.
        return path
    if served := _label_studio_path(written):
        return next(filter(os.path.exists, [root / served, root / Path(served).name]), root / served)
    tidy = os.path.expanduser(written.strip().replace("\\", "/"))  # noqa: PTH111  Path.expanduser raises for ~a.png.
    if _is_foreign(tidy):  # the root stands for the folder of its own name in that path
        tidy = tidy.rpartition(f"/{root.absolute().name}/")[2]
    spellings = (root / unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))
    found = next(filter(os.path.exists, spellings), None)
    if found or is_image_name(tidy):
        return found or root / tidy
    path = root / tidy
    by_id = _images_by_id(path.parent, str(file_stamp(path.parent)))
    files = by_id.get(path.name) or by_id.get(f"#{path.name.lstrip('0')}", [])
    # Prefer an image to the PDF that it was made from.
    files = [name for name in files if not is_pdf_name(name)] or files
    return path.with_name(files[0]) if len(files) == 1 else path


@lru_cache(maxsize=64)
def _images_by_id(folder: Path, stamp: str) -> dict[str, list[str]]:
    """Return the names of a folder's images by each id that may stand for them.

    An id is a file's stem, or the number that ends the stem: COCO_train2014_000000000011.jpg is also "#11". `stamp`
    only serves as a key, so that the cached result is dropped when the folder changes.
    """
    files: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for path in folder.iterdir():
            if is_image_name(path.name):
                files.setdefault(path.stem, []).append(path.name)
                if number := re.search(r"(?:^|[_-])(\d+)$", path.stem):
                    files.setdefault(f"#{number[1].lstrip('0')}", []).append(path.name)
    return files


def guess_root(paths: Sequence[str], candidates: Sequence[Path]) -> Path:
    """Return the candidate folder under which most of these paths exist.

    The first candidate wins a tie. Raise if two other candidates tie and have different files.
    """
    paths = [str(without_fragment(path)[0]) for path in paths]
    found: dict[Path, dict[str, Path]] = {}
    for root in candidates:
        files = {path: locate(path, root) for path in paths}
        found[root] = {path: file.resolve() for path, file in files.items() if os.path.isfile(file)}  # noqa: PTH113
    best = max(found, key=lambda root: len(found[root]))
    rivals = [root for root, files in found.items() if len(files) == len(found[best]) and files != found[best]]
    if rivals and best != candidates[0]:
        raise UserError(
            f"The images, such as {next(iter(found[best]))}, could be in {best} or in {rivals[0]}. Pass --image-root."
        )
    return best


def _scheme(image: str | bytes) -> str | None:
    """Return the scheme of a URL or a data URI in lower case, such as "https", or None for anything else."""
    match = _SCHEME.match(image) if isinstance(image, str) else None
    return match[1].lower() if match else None


class MediaFinder(ImageFinder):
    """Extends `ImageFinder` to find videos too."""

    @cached_property
    def _clips(self) -> dict[Path, VideoFile]:
        return {}

    def find_video(self, video: VideoReference, root: Path) -> VideoFile:
        """Return the clip for a video file, a list of frames or a folder of frames, with its frames chosen."""
        if video.frames:
            return self._of_stills(video.frames, video.rate, root)
        path = self._path(video.source or "", root).absolute()
        spellings = (Path(f"{path}{suffix}") for suffix in ("", *VIDEO_SUFFIXES))  # An id has no suffix.
        path = next(filter(os.path.exists, spellings), path)
        if path not in self._clips:
            if os.path.isdir(path):  # noqa: PTH112  Path.is_dir raises for a name that is too long.
                self._stamp(path)
                return self._of_stills(_frames_in(path), video.rate, path)
            if len(self._clips) >= _REMEMBERED_CLIPS:
                self._clips.clear()
            (self._clips[path],) = self._contents(path, "", lambda: (inspect_video(path, self._settings.video_frames),))
        return self._clips[path]

    def _of_stills(self, frames: tuple[str | bytes, ...], rate: float, root: Path) -> VideoFile:
        """Return a clip of evenly spaced images from this list. `rate` is the list's frames per second."""
        numbers = [number for number, _ in evenly_spaced(range(len(frames)), len(frames), self._settings.video_frames)]
        stills = [self.find(frames[number], root)[0] for number in numbers]
        return clip_of_stills(stills, [number / rate for number in numbers], len(frames) / rate)


def _frames_in(folder: Path) -> tuple[str, ...]:
    """Return the names of a folder's images in natural order, in which 2.png comes before 10.png."""
    names = [path.name for path in folder.iterdir() if is_visible(path.name) and is_image_name(path.name)]
    if not names:
        raise BadRow(f"its video {folder} is a folder with no frames in it.")
    return tuple(sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name)))


def find_images(record: Record, reading: Reading | Row | BadRow, finder: MediaFinder) -> Row:
    """Return the row with a file in place of each image or video reference. Raise BadRow if one is not found."""
    if isinstance(reading, BadRow):
        raise reading
    row = replace(reading.row if isinstance(reading, Reading) else reading, location=record.location)
    root = record.image_root or Path.cwd()

    def find_video(media: MediaReference) -> Part:
        return finder.find_video(media, root) if isinstance(media, VideoReference) else media

    def find_image(media: MediaReference) -> Part | tuple[Part, ...]:
        return finder.find(media.source or "", root, media.page) if isinstance(media, ImageReference) else media

    return with_placed_boxes(row.resolved(find_video).resolved(find_image))
