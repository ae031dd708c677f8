"""Records which rows a run has trained on or held out, so that they can be recognised in other data."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.index.links import RowLinks
from vlm_finetune.data.index.near_copies import Pictures, cached_copies
from vlm_finetune.data.linked_rows import Link
from vlm_finetune.data.media.likeness import HASH_BYTES
from vlm_finetune.data.row import ImageFile
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import read_object, write_atomically

SPLIT_FILE = "split.json"
FORMAT_VERSION = 1
BUILT_IN_READER = "built-in"


@dataclass(frozen=True)
class Overlap:
    """Contains the rows and the images that some data has in common with a `Seen` record."""

    links: NDArray[np.int64]
    """For each row, the first kind of `Link` that ties it to the record, or -1 if there is none."""
    images: frozenset[str]
    """The digests of the rows' images that the record has, or has a near copy of."""

    @property
    def rows(self) -> NDArray[np.bool_]:
        """Return True for each row that is linked to the record."""
        return self.links >= 0


@dataclass(frozen=True)
class Seen:
    """Remembers some rows, such as those that a run has trained on. It stores digests, and no text or pixels."""

    link_names: frozenset[str] = frozenset()
    """The names of their images, documents, prompts and groups."""
    pictures: tuple[Pictures, ...] = ()
    """Their images with the perceptual hash of each, for finding near copies."""

    @classmethod
    def of(cls, rows: RowLinks, hashed: RowLinks | None = None) -> Self:
        """Return a record of these rows. If `hashed` names a part of them, only that part's images are decoded."""
        return cls(frozenset(rows.link_names[0].astype(str).tolist()), ((hashed or rows).pictures,))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(self.link_names | other.link_names, self.pictures + other.pictures)

    def overlap(self, rows: RowLinks) -> Overlap:
        """Find which of these rows share an image, a near copy, a document, a prompt or a group with the record."""
        names, owners, kinds = rows.link_names
        is_shared = np.array([name in self.link_names for name in names.astype(str).tolist()], dtype=bool)
        links = np.full(len(rows.rows), len(Link))
        np.minimum.at(links, owners[is_shared], kinds[is_shared])
        images = names[is_shared & (kinds == Link.IMAGE)]
        for recorded in self.pictures:
            copied = _copied_pictures(rows, recorded)
            _, pictures, picture_owners = rows.shown
            np.minimum.at(links, picture_owners[np.isin(pictures, copied)], Link.NEAR_COPY)
            images = np.concatenate([images, rows.pictures.digests[copied]])
        return Overlap(np.where(links < len(Link), links, -1), frozenset(images.astype(str).tolist()))


@dataclass(frozen=True)
class SplitRecord:
    """Records, as split.json, what a run and the runs behind its --init-from trained on and held out."""

    trained: Seen = Seen()
    held_out: Seen = Seen()
    drawn_from: str | None = None
    """The digest of the dataset that --val-fraction drew from."""
    drawn_rows: tuple[int, ...] = ()
    """The numbers of the rows that --val-fraction drew from it."""
    readers: frozenset[str] = frozenset([BUILT_IN_READER])
    """The code that made these runs' rows from records. Other code may give the same record another prompt."""

    @classmethod
    def read(cls, run: Path, trained_on: list[str]) -> Self:
        """Read a run folder's record. `trained_on` is from its sources.json, and is all that an older run has."""
        path = run / SPLIT_FILE
        if not path.exists():
            return cls(Seen(frozenset(trained_on)))
        saved = read_object(path)
        try:
            trained = Seen(frozenset(trained_on), (_saved_pictures(saved["trained_images"]),))
            held_out = Seen(frozenset(saved["held_out"]), (_saved_pictures(saved["held_out_images"]),))
            return cls(trained, held_out, saved["drawn_from"], tuple(saved["drawn_rows"]), frozenset(saved["readers"]))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Delete it: the run works without.") from error

    def write(self, run: Path) -> None:
        """Write split.json into the run's folder. It leaves out `trained.link_names`, which sources.json stores."""
        content = {
            "format_version": FORMAT_VERSION,
            "drawn_from": self.drawn_from,
            "drawn_rows": self.drawn_rows,
            "readers": sorted(self.readers),
            "held_out": sorted(self.held_out.link_names),
            "held_out_images": _pictures_as_json(self.held_out),
            "trained_images": _pictures_as_json(self.trained),
        }
        write_atomically(run / SPLIT_FILE, json.dumps(content).encode() + b"\n")


def _copied_pictures(rows: RowLinks, recorded: Pictures) -> NDArray[np.int64]:
    """Return the numbers of the rows' pictures that are near copies of recorded ones, but not the very same files."""
    pictures = rows.pictures
    is_new = ~np.isin(pictures.digests, recorded.digests)
    new = Pictures(pictures.digests, pictures.hashes * is_new[:, None], pictures.file)
    return cached_copies(rows.cache_folder, new, recorded)[:, 0]


def _pictures_as_json(seen: Seen) -> list[dict[str, Any]]:
    """Return the file and the perceptual hash (`phash`) of each recorded image that has a hash."""
    images = {}
    for pictures in seen.pictures:
        for number in np.flatnonzero(pictures.hashes.any(axis=1)).tolist():
            file, phash = pictures.file(number), pictures.hashes[number].tobytes().hex()
            images[file.digest] = vars(file) | {"path": str(Path(file.path).absolute()), "phash": phash}
    return list(images.values())


def _saved_pictures(saved: list[dict[str, Any]]) -> Pictures:
    """Rebuild the pictures from what `_pictures_as_json` returned."""
    hashes = np.frombuffer(b"".join(bytes.fromhex(image.pop("phash")) for image in saved), dtype=np.uint8)
    files = [ImageFile(**image) for image in saved]
    digests = np.array([file.digest for file in files], dtype="S32")
    return Pictures(digests, hashes.reshape(len(files), HASH_BYTES), files.__getitem__)
