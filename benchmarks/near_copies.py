"""Measures the search for near copies on folders of different images.

python -m benchmarks.near_copies FOLDER [FOLDER ...] [--sources 40]

For each folder it lists the pairs of its own images that are taken for copies, which should be none. It then makes
altered copies of some images, and counts how many of them are joined to their source among all of the folder's images.
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from vlm_finetune.data.index.near_copies import Pictures, copy_groups, find_copies
from vlm_finetune.data.media.images import inspect_image, is_image_name, load_image
from vlm_finetune.data.media.likeness import HASH_BYTES, perceptual_hash
from vlm_finetune.data.media.pages import inspect_pages
from vlm_finetune.data.row import MediaFile


def resized(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)))


def brightened(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


ALTERATIONS: dict[str, tuple[Callable[[Image.Image], Image.Image], int | None]] = {
    "half size": (lambda image: resized(image, 0.5), None),
    "224 x 224": (lambda image: image.resize((224, 224), Image.Resampling.BILINEAR), None),
    "JPEG 75": (lambda image: image, 75),
    "JPEG 40": (lambda image: image, 40),
    "x 0.7": (lambda image: brightened(image, 0.7), None),
    "x 1.1": (lambda image: brightened(image, 1.1), None),
    "x 1.3": (lambda image: brightened(image, 1.3), None),
    "all three": (lambda image: brightened(resized(image, 0.75), 1.15), 70),
}
"""The ways to alter an image: a change to its pixels, and a JPEG quality, or None to save it without loss."""


def altered_copy(image: Image.Image, alteration: str, stem: Path) -> MediaFile:
    """Save a copy of the image with one of `ALTERATIONS`, and return its file."""
    change, quality = ALTERATIONS[alteration]
    path = stem.with_suffix(".jpg" if quality else ".bmp")
    change(image).save(path, quality=quality)
    return inspect_image(path)


def pictures_of(files: list[MediaFile], hashes: list[bytes]) -> Pictures:
    as_array = np.frombuffer(b"".join(hashes), dtype=np.uint8).reshape(-1, HASH_BYTES)
    return Pictures(np.array([file.digest for file in files], dtype="S32"), as_array, files.__getitem__)


def distinct_images(folder: Path) -> list[MediaFile]:
    """Return the images below the folder, without exact duplicates. A document counts as its first page."""
    paths = sorted(path for path in folder.rglob("*") if is_image_name(path.name))
    first_pages = (inspect_pages(path, "1", 1)[0] for path in paths)
    return list({file.digest: file for file in first_pages}.values())


def measure(folder: Path, source_count: int) -> list[str]:
    """Return lines that report the false matches in the folder, and how many altered copies were found."""
    files = distinct_images(folder)
    hashes = list(map(perceptual_hash, files))
    pairs = np.unique(find_copies(pictures_of(files, hashes)), axis=0)
    lines = [f"{folder.name}: {len(files)} images, {len(pairs)} pairs taken for copies"]
    lines += [f"  {files[first].path} {files[second].path}" for first, second in pairs]
    sources = random.Random(0).sample(range(len(files)), min(source_count, len(files)))
    images = [load_image(files[number]) for number in sources]
    for alteration in ALTERATIONS:
        with tempfile.TemporaryDirectory() as scratch:
            copies = [altered_copy(image, alteration, Path(scratch, str(n))) for n, image in enumerate(images)]
            pictures = pictures_of(files + copies, hashes + list(map(perceptual_hash, copies)))
            groups = copy_groups(len(pictures), find_copies(pictures))
        found = int((groups[len(files) :] == groups[sources]).sum())
        joined = len(files) - len(np.unique(groups[: len(files)]))
        lines.append(f"  {alteration}: {found} of {len(sources)} copies found, {joined} different images joined")
    return lines


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--sources", type=int, default=40, help="How many images of each folder are copied")
    arguments = parser.parse_args(words)
    for folder in arguments.folders:
        print("\n".join(measure(folder, arguments.sources)), flush=True)


if __name__ == "__main__":
    main()
