"""Finds the splits among the files of one folder: by the names of subfolders, or by lists such as `val.txt`."""

import re
import shlex
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from vlm_finetune.data.sources import text
from vlm_finetune.data.sources.base import SPLIT_WORDS

_TRAIN_AND_VALIDATION = "trainval"


def split_word(name: str) -> str | None:
    """Return the split that a name mentions, such as `val` for `autosplit_val`, or None."""
    words = ["test" if word == "holdout" else word for word in re.findall("[a-z]+", name.lower())]
    found = [word for word in words if word in SPLIT_WORDS]
    if {SPLIT_WORDS[word] for word in found} == {"train", "validation"}:
        return _TRAIN_AND_VALIDATION
    return next(iter(found), None)


def has_both_sides(words: Iterable[str | None]) -> bool:
    """Return whether these names of splits include one for training and one that is held out."""
    sides = {word.startswith("train") for word in words if word}
    return len(sides) == 2


def splits_by_folder(
    names: Sequence[str], unlabelled: Container[str] = (), in_longer_names: bool = False
) -> dict[str, list[str]]:
    """Group files by a folder in their path that names a split, such as `train` or `val2017`.

    With `in_longer_names`, folders such as `train_set` and `test_set` count too, if both sides have one. Return no
    groups if a labelled file is in no such folder.
    """

    def grouped(word_of: Callable[[str], str | None]) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for name in names:
            if word := next(filter(None, map(word_of, name.split("/")[:-1])), None):
                splits.setdefault(word, []).append(name)
            elif name not in unlabelled:  # a stray preview or README.pdf must not merge the splits into one
                return {}
        return splits

    exact = grouped(lambda folder: word if (word := folder.lower().rstrip("0123456789")) in SPLIT_WORDS else None)
    if exact or not in_longer_names:
        return exact
    loose = grouped(split_word)
    return loose if has_both_sides(loose) else {}


def split_lists(files: Iterable[str]) -> dict[str, str]:
    """Return the text files that are named after splits, each with its split.

    Beside a `train.txt`, longer names such as `cat_train.txt` do not count. Pascal VOC's lists for other tasks than
    detection are left out.
    """
    paths = [PurePosixPath(name) for name in files if name.endswith(".txt")]
    paths = [
        path for path in paths if "ImageSets" not in path.parts or path.parent.name.lower() in ("main", "imagesets")
    ]
    exact = {str(path): path.stem for path in paths if path.stem.lower() in (*SPLIT_WORDS, _TRAIN_AND_VALIDATION)}
    loose = {str(path): word for path in paths if (word := split_word(path.stem))}
    return exact or (loose if has_both_sides(loose.values()) else {})


def listed_splits(folder: Path, files: Sequence[str], row_of: Callable[[str, str], str]) -> dict[str, list[str]]:
    """Return the rows of each split, from the lists among these files, which have one row on each line.

    `row_of` gets a list's name and one of its lines.
    """
    splits: dict[str, list[str]] = {}
    for name, word in split_lists(files).items():
        lines = filter(None, map(str.strip, text.lines(folder / name)))
        earlier = set(splits.setdefault(word, []))  # Pascal VOC has a list for each class, with the same images
        splits[word] += [row for line in lines if (row := row_of(name, line)) not in earlier]
    return splits


def doubt_about_lists(folder: Path, lists: Mapping[str, str]) -> str | None:
    """Return a message if these lists of splits, from `split_lists`, were not read and hold some rows out."""
    if all(word.startswith("train") for word in lists.values()):
        return None
    return (
        f"{folder} has lists of splits that are not read, so held-out images would be trained: "
        f"{', '.join(list(lists)[:5])}. If each line has an image and its answer, pass the training list as --dataset. "
        "Otherwise put each split's rows into a file or a folder of its own, or drop the others in a --transform.\n"
        f"To go on without the lists, pass --ignore-files {shlex.quote(','.join(lists))}"
    )


def doubt_about_splits(folder: Path, names: Collection[str]) -> str | None:
    """Return a message if these files, which would all be trained, lie in folders of several splits."""
    folders = {
        part: split_word(part) for path in {name.rpartition("/")[0] for name in names} for part in path.split("/")
    }
    if not has_both_sides(folders.values()):
        return None
    found = ", ".join(sorted(part for part, word in folders.items() if word)[:5])
    return (
        f"All images in {folder} would be trained, but some of its folders look like splits: {found}. "
        "Sort them all into the folders train, validation and test, or pass one folder as --dataset."
    )
