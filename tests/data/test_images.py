import random

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from vlm_finetune.data.media import images
from vlm_finetune.data.media.images import inspect_image, load_image
from vlm_finetune.data.row import BadRow

RED, WHITE = (255, 0, 0), (255, 255, 255)
# What a camera did to the upright picture, for each orientation that it then records.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def loaded(image, path, **options):
    image.save(path, **options)
    file = inspect_image(path)
    result = load_image(file)
    assert (result.mode, result.size) == ("RGB", (file.width, file.height))
    return result


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation(orientation, suffix, tmp_path):
    upright, exif = Image.new("RGB", (96, 48), WHITE), Image.Exif()
    upright.paste(RED, (0, 0, 32, 16))
    exif[ExifTags.Base.Orientation] = orientation
    image = loaded(upright.transpose(STORED[orientation]), tmp_path / f"a.{suffix}", exif=exif)
    assert image.size == (96, 48)
    assert image.getpixel((4, 4)) == pytest.approx(RED, abs=12)


def palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, *RED])
    return image


def grey(value, dtype):
    return Image.fromarray(np.full((8, 8), value, dtype))


@pytest.mark.parametrize(
    ("image", "suffix", "options", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "png", {}, WHITE),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "webp", {"lossless": True}, (255, 127, 127)),
        (Image.new("LA", (8, 8), (0, 0)), "png", {}, WHITE),
        (Image.new("RGB", (8, 8), RED), "png", {"transparency": RED}, WHITE),
        (palette(), "gif", {}, RED),
        (palette(), "png", {"transparency": 1}, WHITE),
        (Image.new("1", (8, 8), 1), "tiff", {}, WHITE),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "jpg", {}, RED),
        (grey(0x4000, np.uint16), "png", {}, (64, 64, 64)),
        (grey(0x4000, ">u2"), "tiff", {}, (64, 64, 64)),
        (grey(0x4000, np.uint16), "png", {"transparency": 0x4000}, WHITE),
        (grey(0x4000, np.int32), "tiff", {}, (64, 64, 64)),
        (grey(0.25, np.float32), "tiff", {}, (64, 64, 64)),
        (Image.new("RGB", (1, 1), RED), "bmp", {}, RED),
        (Image.new("RGB", (1, 3000), RED), "png", {}, RED),
    ],
)
def test_every_mode_becomes_the_right_colour(image, suffix, options, colour, tmp_path):
    assert loaded(image, tmp_path / f"a.{suffix}", **options).getpixel((0, 0)) == pytest.approx(colour, abs=1)


def test_inspecting_a_png_does_not_decode_it(folder, monkeypatch):
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda _: pytest.fail("decoded"))
    assert inspect_image(folder / "b.png").width == 90


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif", "gif", "bmp"])
def test_a_cut_file_is_a_bad_row(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.effect_noise((64, 64), 60).convert("RGB").save(path)
    content = path.read_bytes()
    for length in (0, 20, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(BadRow, match=path.name):
            load_image(inspect_image(path))


def test_too_many_pixels(folder, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(BadRow, match="over the limit of 4,000 pixels"):
        inspect_image(folder / "a.png")


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_shrunk_jpeg_fails_where_the_whole_one_does(options, folder):
    Image.effect_noise((64, 48), 60).convert("RGB").save(path := folder / "noise.jpg", **options)
    sound, rng, outcomes = path.read_bytes(), random.Random(0), set()

    def outcome(may_shrink):
        try:
            return bool(load_image(inspect_image(path), may_shrink))
        except BadRow as problem:
            return str(problem)

    for _ in range(150):
        at = rng.randrange(len(sound))
        path.write_bytes(sound[:at] + rng.choice([b"", rng.randbytes(4) + sound[at:], b"\xff\xc4" + sound[at:]]))
        assert outcome(True) == outcome(False)
        outcomes.add(outcome(True))
    assert True in outcomes
    assert len(outcomes) > 2
