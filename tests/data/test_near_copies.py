"""The search for near copies: what it finds, what it leaves apart, and how much work it does."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from benchmarks.near_copies import ALTERATIONS, altered_copy, distinct_images, measure, pictures_of
from tests.data.test_groups import photo
from tests.support.data import draw
from vlm_finetune.data.demo import BUILTINS
from vlm_finetune.data.index import near_copies
from vlm_finetune.data.index.near_copies import MOST_REFUSALS, Pictures, copy_groups, find_copies
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.media.likeness import HASH_BYTES, perceptual_hash


def groups_of(files):
    pictures = pictures_of(files, list(map(perceptual_hash, files)))
    return copy_groups(len(files), find_copies(pictures))


def test_every_kind_of_copy_is_joined_to_its_source_and_to_no_other(tmp_path):
    files, sources = [], []
    for seed in range(4):
        with Image.open(tmp_path / photo(tmp_path / f"{seed}.png", seed, size=(200, 150))) as image:
            files += [altered_copy(image, name, tmp_path / f"{seed}-{n}") for n, name in enumerate(ALTERATIONS)]
        sources += [seed] * len(ALTERATIONS)
    groups = groups_of(files)
    assert len(set(groups)) == len(set(zip(groups, sources, strict=True))) == 4


def forms(folder):
    """Draw forms that differ in a single digit."""
    font = ImageFont.load_default(14)
    for digit in range(10):
        page = ImageDraw.Draw(image := Image.new("RGB", (600, 800), "white"))
        for top in range(60, 760, 50):
            page.rectangle((30, top, 570, top + 40), outline="black")
            page.text((40, top + 10), f"Field {top}: 123{digit if top == 110 else 4}", "black", font)
        image.save(folder / f"{digit}.png")


def plain_colours(folder):
    for number, colour in enumerate(["red", "darkred", "blue", "white", "black", "#646464", "#6e6e6e"]):
        Image.new("RGB", (40, 40), colour).save(folder / f"{number}.png")


def coloured_discs(folder):
    for colour in ("red", "blue", "green", "orange", "purple"):
        ImageDraw.Draw(image := Image.new("RGB", (64, 64), "white")).ellipse((10, 14, 50, 54), colour)
        image.save(folder / f"{colour}.png")


def grids(folder):
    for seed in range(40):
        draw(folder / f"{seed}.png", seed)


DEMOS = [BUILTINS[f"builtin:{name}"] for name in ("parcels", "invoices", "shapes")]


@pytest.mark.parametrize("write", [forms, plain_colours, coloured_discs, grids, *DEMOS])
def test_different_images_that_look_alike_stay_apart(write, tmp_path):
    write(tmp_path)
    files = distinct_images(tmp_path)[:100]
    assert len(set(groups_of(files))) == len(files) >= 5


def test_the_benchmark_counts_the_copies_that_are_found(tmp_path):
    for seed in range(3):
        photo(tmp_path / f"{seed}.png", seed)
    assert measure(tmp_path, source_count=2)[:2] == [
        f"{tmp_path.name}: 3 images, 0 pairs taken for copies",
        "  half size: 2 of 2 copies found, 0 different images joined",
    ]


def search(hashes, verdict, monkeypatch):
    """Search among made-up hashes, and return the pairs that were found and those that were compared."""
    compared = []
    monkeypatch.setattr(near_copies, "map_in_order", map)
    monkeypatch.setattr(near_copies.Thumbnail, "of", lambda number: number)
    monkeypatch.setattr(near_copies, "show_same_picture", lambda *pair: compared.append(pair) or verdict(*pair))
    return find_copies(Pictures(np.zeros(len(hashes), "S32"), hashes, int)), compared


@pytest.mark.parametrize("are_copies", [False, True])
def test_thousands_of_equal_hashes_cost_a_few_comparisons_each(are_copies, monkeypatch):
    copies, compared = search(np.full((3000, HASH_BYTES), 7, np.uint8), lambda *_: are_copies, monkeypatch)
    assert len(compared) <= MOST_REFUSALS * 3000
    assert len(set(copy_groups(3000, copies))) == (1 if are_copies else 3000)


def test_copies_are_found_among_many_other_images(monkeypatch):
    rng = np.random.RandomState(0)
    hashes = rng.randint(0, 256, (20_000, HASH_BYTES), dtype=np.uint8)
    hashes[-200:] = hashes[:200] ^ np.packbits(rng.rand(200, 256) < 0.08, axis=1)
    _, compared = search(hashes, lambda *_: True, monkeypatch)
    assert sorted(compared) == [(number, 19_800 + number) for number in range(200)]


def test_a_file_that_has_gone_is_no_copy(tmp_path):
    files = [inspect_image(tmp_path / photo(tmp_path / name, 0)) for name in ("a.png", "a.bmp")]
    pictures = pictures_of(files, list(map(perceptual_hash, files)))
    (tmp_path / "a.bmp").unlink()
    assert not len(find_copies(pictures))
