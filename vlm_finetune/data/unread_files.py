"""Accounts for the files below a dataset's folder. Each must be read, be harmless, or be named in --ignore-files."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES

_DOCUMENTATION = re.compile(
    r"read_?me|licen[cs]e|copy(ing|right)|citation|notice|changelog|authors|source\.|requirements"
    r"|datasheet|data(set)?.?card|contributing|croissant"
)
_HARMLESS = (
    *("thumbs.db", "desktop.ini", "dataset_info.json", "dataset_infos.json", "dataset-metadata.json", "makefile"),
    *(".py", ".pyc", ".ipynb", ".sh", ".bat", ".m", ".r"),  # code
    *(".zip", ".tar", ".tgz", ".7z", ".rar"),  # the archive that the files came from
    *(".md5", ".sha256", "sums", ".cache", ".log", ".url", ".bib", ".bak", ".tmp", ".lock", ".xmp", ".aae", ".dvc"),
)
_NAME_LIST_BYTES = 100_000
_SHOWN_KINDS = 6
_SAMPLED_CAPTIONS = 20
_MASK_WORDS = {"mask", "masks", "label", "labels", "annotation", "annotations", "gt", "seg", "segmentation"}


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a relative path, or its last part, matches one of these glob patterns in any case."""
    name = name.lower()
    return any(fnmatch(part, pattern.lower()) for pattern in patterns for part in (name, name.rpartition("/")[2]))


def is_harmless(name: str) -> bool:
    """Return whether a file's name shows that it has no labels, as for a licence or a script."""
    last = name.rpartition("/")[2].lower()
    return bool(_DOCUMENTATION.match(last)) or re.sub(r"\.(gz|bz2|xz)$", "", last).endswith(_HARMLESS)


def unexplained_files(folder: Path, files: Sequence[str], explained: Collection[str]) -> str | None:
    """Return a message about the files that nothing accounts for, or None if there are none.

    Args:
        files: The relative paths of all files below the folder.
        explained: Glob patterns for the files that the reader uses, and for those that the user leaves out.
    """
    runs = tuple(name.removesuffix("recipe.json") for name in files if name.endswith("/recipe.json"))
    by_kind: dict[str, list[str]] = defaultdict(list)
    stems = {PurePosixPath(name).stem for name in files if name.lower().endswith(IMAGE_SUFFIXES)}
    for name in files:
        if name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES) or name.startswith(runs):
            continue
        path = PurePosixPath(name)
        is_about_an_image = path.stem in stems and not name.lower().endswith(_HARMLESS)  # such as notice_1.txt
        if is_harmless(name) and not is_about_an_image:
            continue
        if not (matches_any(name, explained) or _lists_only_folders(folder, name)):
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


def _is_mask_of_another(stem: str, stems: Collection[str]) -> bool:
    """Return whether this is another image's name with an ending such as `_mask`. The names have no suffixes."""
    original, _, ending = stem.replace("-", "_").rpartition("_")
    return ending.lower() in _MASK_WORDS and stem[: len(original)] in stems


def _lists_only_folders(folder: Path, name: str) -> bool:
    """Return whether a text file only lists the names of subfolders, as a `classes.txt` does."""
    path = folder / name
    if path.suffix.lower() != ".txt" or not path.is_file() or path.stat().st_size > _NAME_LIST_BYTES:
        return False
    lines = set(map(str.strip, path.read_text("utf-8-sig", errors="replace").splitlines())) - {""}
    return lines <= {inner.name for pattern in ("*/", "train*/*/") for inner in folder.glob(pattern)}


def doubt_about_captions(folder: Path, captions: Mapping[str, str], images: int, has_classes: bool) -> str | None:
    """Return a message if the files beside the images may be something other than their answers, or else None.

    `captions` has each image's file, by the image's name, and `images` is the number of all images.
    """
    sample = list(captions.values())[:_SAMPLED_CAPTIONS]
    if 2 * sum(_is_mainly_numbers(folder / name) for name in sample) > len(sample):
        cause = "they are mainly numbers, as boxes are. To read those, pass --folder-layout images and a --transform"
    elif has_classes and sample and 2 * len(captions) < images:
        cause = f"only {len(captions):,} of {images:,} images have one"
    else:
        return None
    other = " If the folders' names are, pass --folder-layout classes." if has_classes else ""
    return (
        f"The answers would be the files beside the images in {folder}, such as {sample[0]}, but {cause}. "
        f"If they are the answers, pass --folder-layout captions.{other}"
    )


def _is_mainly_numbers(path: Path) -> bool:
    """Return whether a file starts with four or more numbers among fewer words."""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        words = re.findall(r"[^\s,;]+", file.read(999))
        numbers = [word for word in words if re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", word)]
        return len(numbers) >= 4 and 2 * len(numbers) > len(words)
    return False


def doubt_about_classes(folder: Path, images: Sequence[str]) -> str | None:
    """Return a message if the top folders of these images may be something other than their classes, or else None."""
    paths = [name.split("/")[:-1] for name in images]
    tops = {path[0] for path in paths if path}
    words = [set(re.findall("[a-z]+", top.lower())) for top in tops]
    parents: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        for inner in path[1:]:
            parents[inner].add(path[0])
    stems = {name.rpartition(".")[0] for name in images}
    repeated = [name for name, above in parents.items() if len(above) > 1 and name.lower() not in ("images", "img")]
    if any("train" in own for own in words) and any(
        own & {"test", "val", "valid", "validation", "holdout"} for own in words
    ):
        cause = "those look like splits. Name them train, validation and test, or pass one of them as --dataset"
    elif mask := next((stem for stem in sorted(stems) if _is_mask_of_another(stem, stems)), None):
        cause = f"{mask} looks like the mask of another image. Leave such files out with --ignore-files"
    elif any(own & _MASK_WORDS for own in words) and any(own & {"image", "images", "img", "imgs"} for own in words):
        cause = "those look like images and their masks. List the rows in a metadata.csv"
    elif repeated:
        cause = f"several of them have a folder {repeated[0]}, which may be a class or a split. Pass one as --dataset"
    else:
        return None
    return (
        f"The answers would be the names of the folders in {folder} ({', '.join(sorted(tops)[:5])}), but {cause}. "
        "If those names are the answers, pass --folder-layout classes."
    )
