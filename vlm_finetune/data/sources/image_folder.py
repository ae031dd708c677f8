"""Reads a folder of images that has no table: with a text file for each, a folder for each class, or no answers."""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ignored_files
from vlm_finetune.data.media.images import IMAGE_SUFFIXES, is_pdf_name
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES, is_video_name
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import text
from vlm_finetune.data.sources.base import Record, Source, choose_split, file_stamp
from vlm_finetune.data.sources.folder_splits import (
    doubt_about_lists,
    doubt_about_splits,
    has_both_sides,
    listed_splits,
    split_lists,
    splits_by_folder,
)
from vlm_finetune.data.unread_files import doubt_about_captions, doubt_about_classes, is_harmless, matches_any
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn_once

_KINDS = {
    "captions": "images with a text file each",
    "classes": "images in a folder for each class",
    "images": "images",
}
_STRUCTURED = re.compile(r"\.(json|jsonl|geojson|xml|alto|hocr|ya?ml|csv|tsv|box|pts|svg|rtf|srt|vtt|dat|ann)$")
"""These files beside an image are text too, but their format needs reading."""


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

    def __init__(self, folder: Path, settings: DataSettings) -> None:
        self.folder, ignored, self._is_current = folder, ignored_files(settings), settings.reading_version > 1
        self.files = [name for name in list_files(folder) if not matches_any(name, ignored)]
        media = [name for name in self.files if name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)]
        self._media = _without_stray_pdfs(media)
        # Where there are images, a PDF or a clip is often only the original that they were taken from.
        stills = [name for name in media if not (is_pdf_name(name) or is_video_name(name))]
        self.has_stills, self.images = bool(stills), stills or self._media
        beside = self._files_beside_images()
        endings = [end for end, files in beside.items() if self._is_current and self._is_prose(end, files)]
        self._ending = endings[0] if len(endings) == 1 and ".txt" not in beside else ".txt"
        self.captions = beside.get(self._ending, {})

    def _files_beside_images(self) -> dict[str, dict[str, str]]:
        """Return, for each ending such as `.gt.txt`, the images that have such a file of their name, with that file."""
        images: dict[str, list[str]] = defaultdict(list)
        for name in self.images:
            images[name].append(name)
            images[name.rpartition(".")[0]].append(name)
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for name in sorted({*self.files} - {*self._media}, key=len):  # a.jpg.txt comes last, and wins over a.txt
            dots = (dot.start() for dot in re.finditer(r"\.(?=[^/]*$)", name))
            if place := max((dot for dot in dots if name[:dot] in images), default=0):
                found[name[place:].lower()] |= dict.fromkeys(images[name[:place]], name)
        return found

    def _is_prose(self, ending: str, files: dict[str, str]) -> bool:
        """Return whether the files with this ending are plain text, by the first of them."""
        with suppress(UserError), text.open_text(self.folder / min(files.values())) as file:
            return not (
                is_harmless(ending) or _STRUCTURED.search(ending) or re.search(r'\0|\A\s*(<\?xml|\{")', file.read(999))
            )
        return ending.endswith(".txt")  # each row then reports its file's encoding

    def has_classes(self) -> bool:
        """Return whether the images are in two or more subfolders. A few may lie beside those, as a preview does."""
        nested = [name for name in self.images if "/" in name]
        least = 0.8 * len(self.images) if self._is_current else len(self.images)
        return len(nested) >= least and len(set(map(_class_of, nested))) > 1

    def split_source(self, layout: str, split: str | None) -> Source:
        """Return the source of one split, if lists or deeper folders divide the images, or else that of all images."""
        captions = set(self.captions.values())
        lists = split_lists(name for name in self.files if name not in captions) if self._is_current else {}
        splits = self._listed(list(lists))
        reads = tuple(map(glob.escape, lists)) if splits else ()
        if self._is_current and layout == "captions" and not lists:
            splits = splits_by_folder(self.images, {*self.images} - self.captions.keys(), in_longer_names=True)
        if not has_both_sides(splits):
            source = self.source(layout)
            doubt = doubt_about_lists(self.folder, lists) or doubt_about_splits(self.folder, self.images)
            return replace(source, doubt=source.doubt or doubt)
        chosen = choose_split(split, splits, str(self.folder))
        source = self.source(layout, splits[chosen])
        return replace(source, name=f"{self.folder} ({chosen})", split=chosen, reads=(*source.reads, *reads))

    def _listed(self, lists: list[str]) -> dict[str, list[str]]:
        """Return the images of each split, or nothing unless every line of these lists names exactly one image."""
        by_ending: dict[str, set[str]] = defaultdict(set)
        for name in self.images if lists else ():
            for start in (0, *(slash.end() for slash in re.finditer("/", name))):
                by_ending[name[start:]].add(name)
                by_ending[name[start:].rpartition(".")[0]].add(name)

        def image_of(_: str, line: str) -> str:
            (image,) = by_ending[line.replace("\\", "/").removeprefix("./")]
            return image

        with suppress(ValueError, UserError):
            return listed_splits(self.folder, lists, image_of)
        return {}

    def source(self, layout: str, images: list[str] | None = None) -> Source:
        """Return a source with a record for each of these images, or all. `layout` is a key of `_KINDS`."""
        images = self.images if images is None else images
        if others := sorted({*self._media} - {*self.images}):
            found = (
                f"{self.folder} has images, so its PDFs and videos are not read: {len(others):,}, such as {others[0]}"
            )
            warn_once(f"{found}. To read them, list all the files in a metadata.csv.")

        def records() -> Iterator[Record]:
            return (Record(str(self.folder / name), self._fields(name, layout)) for name in images)

        content = hashlib.sha256()
        for name in images:
            caption = self.captions.get(name)
            content.update(ascii([name, caption and file_stamp(self.folder / caption)]).encode())
        identity = [str(self.folder), str(self.folder.resolve()), layout, content.hexdigest()]
        source = Source(str(self.folder), _KINDS[layout], records, (self.folder.absolute(),), identity, len(images))
        if layout == "classes":
            return replace(source, doubt=doubt_about_classes(self.folder, self.images))
        if layout != "captions":
            return source
        doubt = doubt_about_captions(self.folder, self.captions, len(self.images), self.has_classes())
        return replace(source, reads=(f"*{self._ending}",), doubt=doubt)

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
