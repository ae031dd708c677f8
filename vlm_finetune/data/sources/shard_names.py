"""Finds the WebDataset shards that a pattern or a folder means."""

import glob
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.sources.image_folder import is_visible, list_files
from vlm_finetune.utils.errors import UserError

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_SHARDS = 100_000
_BRACES = re.compile(r"\{(?:(\d{1,12})\.\.(\d{1,12})|([^{}]*,[^{}]*))\}")
# These are the files that img2dataset, timm and wids write beside their shards.
_BOOKKEEPING = re.compile(r"\d+\.parquet|.*(stats|info|sizes|index)\.json")


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith(SHARD_SUFFIXES)


def shards_in(folder: Path, tables: list[Path]) -> list[Path]:
    """Return the shards in a folder, whose data files are `tables`.

    Return none if the folder also has a data file or an image. A tar file is then only the archive that they came from.
    """
    found = [path for subfolder in ("", "data") for path in (folder / subfolder).glob("*") if is_shard(path)]
    if not found or not all(_BOOKKEEPING.fullmatch(path.name) for path in tables):
        return []
    if any(name.lower().endswith(IMAGE_SUFFIXES) for name in list_files(folder)):
        return []
    return sorted(path for path in found if is_visible(path.name) and not path.is_dir())


def shards_matching(pattern: Path) -> list[Path]:
    """Return the existing shards that a glob or a brace pattern names."""
    return [path for name in _names(pattern) for path in _matches(name)] if is_shard(pattern) else []


def require_shards(pattern: Path) -> list[Path]:
    """Return the shards that a pattern names. Raise UserError if one is missing, as after a partial copy."""
    names = _names(pattern)
    if missing := [name for name in names if not _matches(name)]:
        more = f", nor do {len(missing) - 1:,} more of its {len(names):,} shards" if len(missing) > 1 else ""
        raise UserError(f"The dataset {pattern} cannot be read: {missing[0]} does not exist{more}.")
    return list(dict.fromkeys(shards_matching(pattern)))


def _matches(name: str) -> list[Path]:
    """Return the file with exactly this name, or else the files that match it as a glob."""
    return [Path(name)] if Path(name).exists() else sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207


def _names(pattern: Path) -> list[str]:
    """Return the names that a brace pattern expands to. Raise UserError if there are too many."""
    names = list(islice(_expanded(str(pattern)), MAX_SHARDS + 1))
    if len(names) > MAX_SHARDS:
        raise UserError(f"The dataset {pattern} names over {MAX_SHARDS:,} shards, which is the limit.")
    return names


def _expanded(pattern: str) -> Iterator[str]:
    """Yield each name of a brace pattern, such as `shard-{000..009}.tar` or `{a,b}.tar`."""
    match = _BRACES.search(pattern)
    if not match:
        yield pattern
        return
    first, last, words = match.groups()
    low, high = sorted([first, last], key=int) if first else ("0", "0")
    for choice in words.split(",") if words else (str(n).zfill(len(low)) for n in range(int(low), int(high) + 1)):
        yield from _expanded(pattern[: match.start()] + choice + pattern[match.end() :])
