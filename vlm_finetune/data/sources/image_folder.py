"""Reads a folder of images that has no table: with a .txt for each, a folder for each class, or no answers."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from vlm_finetune.data.media.images import IMAGE_SUFFIXES, is_pdf_name
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES, is_video_name
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import text
from vlm_finetune.data.sources.base import Record, Source, file_stamp
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn_once

_KINDS = {"captions": "images with a .txt each", "classes": "images in a folder for each class", "images": "images"}


def is_visible(name: str) -> bool:
    """Return False for hidden files, and for the helper files that macOS and Office leave behind."""
    return not name.startswith((".", "__MACOSX", "~$"))


def list_files(folder: Path) -> list[str]:
    """Return every visible file below a folder as a relative path, in the same order on every system."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:  # a link leads back to a folder that has been listed
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_visible, folders))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [prefix + name for name in files if is_visible(name)]
    return sorted(found)


class ImageFolder:
    """Contains the images below a folder, with their caption files.

    A folder without images gives its PDFs and videos.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, list_files(folder)
        media = [name for name in self.files if name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)]
        self._media = _without_stray_pdfs(media)
        # Where there are images, a PDF or a clip is often only the original that they were taken from.
        stills = [name for name in media if not (is_pdf_name(name) or is_video_name(name))]
        self.has_stills, self.images = bool(stills), stills or self._media
        texts = {name[:-4]: name for name in self.files if name.lower().endswith(".txt")}
        captions = ((name, texts.get(name) or texts.get(name.rpartition(".")[0])) for name in self.images)
        self.captions = {name: caption for name, caption in captions if caption}

    def has_classes(self) -> bool:
        """Return whether every image is in a subfolder, and there are at least two such subfolders."""
        return all("/" in name for name in self.images) and len(set(map(_class_of, self.images))) > 1

    def source(self, layout: str) -> Source:
        """Return a source with one record for each image. `layout` is `captions`, `classes` or `images`."""
        if others := sorted({*self._media} - {*self.images}):
            found = (
                f"{self.folder} has images, so its PDFs and videos are not read: {len(others):,}, such as {others[0]}"
            )
            warn_once(f"{found}. To read them, list all the files in a metadata.csv.")

        def records() -> Iterator[Record]:
            return (Record(str(self.folder / name), self._fields(name, layout)) for name in self.images)

        content = hashlib.sha256()
        for name in self.images:
            caption = self.captions.get(name)
            content.update(ascii([name, caption and file_stamp(self.folder / caption)]).encode())
        identity = [str(self.folder), str(self.folder.resolve()), layout, content.hexdigest()]
        return Source(str(self.folder), _KINDS[layout], records, (self.folder.absolute(),), identity, len(self.images))

    def _fields(self, name: str, layout: str) -> dict[str, str] | BadRow:
        """Return one image's record: its path, with its class or its caption if the layout has one."""
        if layout == "classes" and "/" in name:
            return {"image": name, "label": _class_of(name)}
        if layout != "captions" or name not in self.captions:
            return {"image": name}
        try:
            return {"image": name, "text": "".join(text.lines(self.folder / self.captions[name])).strip()}
        except UserError as error:
            return BadRow(str(error))


def _without_stray_pdfs(names: list[str]) -> list[str]:
    """Return the names without top-level PDFs that only describe the dataset, such as a README or a paper."""
    is_nested = 2 * sum("/" in name for name in names) > len(names)

    def is_stray(name: str) -> bool:
        return "/" not in name and is_pdf_name(name) and (is_nested or name.lower().startswith(("readme", "licen")))

    return [name for name in names if not is_stray(name)]


def _class_of(name: str) -> str:
    return name.partition("/")[0]
