"""Which tar shards a pattern or a folder means."""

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
# What img2dataset, timm and wids leave beside their shards.
_BOOKKEEPING = re.compile(r"\d+\.parquet|.*(stats|info|sizes|index)\.json")


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith(SHARD_SUFFIXES)


def shards_in(folder: Path, tables: list[Path]) -> list[Path]:
    """None beside a data file or an image: there, a tar file is the archive that they came out of."""
    found = [path for place in ("", "data") for path in (folder / place).glob("*") if is_shard(path)]
    if not found or not all(_BOOKKEEPING.fullmatch(path.name) for path in tables):
        return []
    if any(name.lower().endswith(IMAGE_SUFFIXES) for name in list_files(folder)):
        return []
    return sorted(path for path in found if is_visible(path.name) and not path.is_dir())


def shards_matching(pattern: Path) -> list[Path]:
    """Those that are there, of a glob or a brace pattern."""
    return [path for name in _names(pattern) for path in _matches(name)] if is_shard(pattern) else []


def require_shards(pattern: Path) -> list[Path]:
    """A gap in a numbered range is a shard that was not copied."""
    names = _names(pattern)
    if missing := [name for name in names if not _matches(name)]:
        more = f", nor do {len(missing) - 1:,} more of its {len(names):,} shards" * (len(missing) > 1)
        raise UserError(f"The dataset {pattern} cannot be read: {missing[0]} does not exist{more}.")
    return list(dict.fromkeys(shards_matching(pattern)))


def _matches(name: str) -> list[Path]:
    return [Path(name)] if Path(name).exists() else sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207


def _names(pattern: Path) -> list[str]:
    if len(names := list(islice(_expanded(str(pattern)), MAX_SHARDS + 1))) > MAX_SHARDS:
        raise UserError(f"The dataset {pattern} names over {MAX_SHARDS:,} shards, which is the limit.")
    return names


def _expanded(pattern: str) -> Iterator[str]:
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, words = match.groups()
    low, high = sorted([first, last], key=int) if first else ("0", "0")
    for choice in words.split(",") if words else (str(n).zfill(len(low)) for n in range(int(low), int(high) + 1)):
        yield from _expanded(pattern[: match.start()] + choice + pattern[match.end() :])
