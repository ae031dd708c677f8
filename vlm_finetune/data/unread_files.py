"""Accounts for the files below a dataset's folder. Each must be read, be harmless, or be named in --ignore-files."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES

_DOCUMENTATION = re.compile(
    r"read_?me|licen[cs]e|copy(ing|right)|citation|notice|changelog|authors|source\.|requirements"
)
_HARMLESS = (
    *("thumbs.db", "desktop.ini", "dataset_info.json", "dataset_infos.json", "dataset-metadata.json", "makefile"),
    *(".py", ".pyc", ".ipynb", ".sh", ".bat", ".m", ".r"),  # code
    *(".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"),  # the archive that the files came from
    *(".md5", ".sha256", "sums", ".cache", ".log", ".url", ".bib", ".bak", ".tmp", ".lock", ".xmp", ".aae", ".dvc"),
)
_NAME_LIST_BYTES = 100_000
_SHOWN_KINDS = 6


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a relative path, or its last part, matches one of these glob patterns in any case."""
    name = name.lower()
    return any(fnmatch(part, pattern.lower()) for pattern in patterns for part in (name, name.rpartition("/")[2]))


def is_harmless(name: str) -> bool:
    """Return whether a file's name shows that it has no labels, as for a licence or a script."""
    last = name.rpartition("/")[2].lower()
    return bool(_DOCUMENTATION.match(last)) or last.endswith(_HARMLESS)


def unexplained_files(folder: Path, files: Sequence[str], explained: Collection[str]) -> str | None:
    """Return a message about the files that nothing accounts for, or None if there are none.

    Args:
        files: The relative paths of all files below the folder.
        explained: Glob patterns for the files that the reader uses, and for those that the user leaves out.
    """
    runs = tuple(name.removesuffix("recipe.json") for name in files if name.endswith("/recipe.json"))
    by_kind: dict[str, list[str]] = defaultdict(list)
    for name in files:
        if name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES) or name.startswith(runs):
            continue
        if not (is_harmless(name) or matches_any(name, explained) or _lists_only_folders(folder, name)):
            path = PurePosixPath(name)
            by_kind[f"*{path.suffix.lower()}" if path.suffix else path.name].append(name)
    if not by_kind:
        return None
    kinds = sorted(by_kind.items(), key=lambda item: -len(item[1]))[:_SHOWN_KINDS]
    listing = [f"  {kind}: {len(names):,}, such as {names[0]}" for kind, names in kinds]
    patterns = ",".join(names[0] if len(names) == 1 else kind for kind, names in kinds)
    return "\n".join(
        [
            f"{folder} has files that are not read, and they could have the answers or the splits:",
            *listing,
            "If one of them lists the rows, pass it as --dataset. Save a spreadsheet as 'CSV UTF-8' first.",
            "If they are Pascal VOC's or YOLO's boxes, pass --layout objects.",
            "For another format, pass --folder-layout images, and a --transform that reads each image's file.",
            f"To go on without them, pass --ignore-files {shlex.quote(patterns)}",
        ]
    )


def _lists_only_folders(folder: Path, name: str) -> bool:
    """Return whether a text file only lists the names of subfolders, as a `classes.txt` does."""
    path = folder / name
    if path.suffix.lower() != ".txt" or not path.is_file() or path.stat().st_size > _NAME_LIST_BYTES:
        return False
    lines = set(map(str.strip, path.read_text("utf-8-sig", errors="replace").splitlines())) - {""}
    return lines <= {inner.name for pattern in ("*/", "train*/*/") for inner in folder.glob(pattern)}


def doubt_about_classes(folder: Path, images: Sequence[str]) -> str | None:
    """Return a message if the top folders of these images may be something other than their classes, or else None."""
    paths = [name.split("/")[:-1] for name in images]
    tops = {path[0] for path in paths if path}
    words = [set(re.findall("[a-z]+", top.lower())) for top in tops]
    parents: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        for inner in path[1:]:
            parents[inner].add(path[0])
    repeated = [name for name, above in parents.items() if len(above) > 1 and name.lower() not in ("images", "img")]
    if any("train" in own for own in words) and any(own & {"test", "val", "valid", "validation"} for own in words):
        cause = "those look like splits. Name them train, validation and test, or pass one of them as --dataset"
    elif any(own & {"masks", "labels", "annotations", "gt"} for own in words) and any("images" in own for own in words):
        cause = "those look like images and their masks. List the rows in a metadata.csv"
    elif repeated:
        cause = f"several of them have a folder {repeated[0]}, which may be a class or a split. Pass one as --dataset"
    else:
        return None
    return (
        f"The answers would be the names of the folders in {folder} ({', '.join(sorted(tops)[:5])}), but {cause}. "
        "If those names are the answers, pass --folder-layout classes."
    )
