"""A row far over the limit is refused or cut before most of it is tokenized, and is cut to the same tokens."""

import random

import pytest

from tests.support.data import as_example, draw
from tests.support.families import BUILDERS
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.data.encoding import truncation
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.truncation import fit
from vlm_finetune.data.index.entries import Entry
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import BadRow, Row, Turn
from vlm_finetune.models.spec import load_spec


@pytest.fixture(scope="module", params=["qwen3_5", "llama", "t5"])
def encoder(request, tmp_path_factory):
    return RowEncoder(load_spec(ModelSettings(name=str(BUILDERS[request.param](tmp_path_factory.mktemp("model"))))))


@pytest.mark.parametrize("turns", [["red " * 10**7, "no"], ["one", "no"] * 25_000], ids=["characters", "turns"])
def test_work_is_bounded_by_the_limit(encoder, turns, monkeypatch):
    sizes, encode = [], encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda row: sizes.append(len(repr(row))) or encode(row))
    with pytest.raises(BadRow, match=r"more than \d+ tokens, over the limit of 512"):
        fit(as_example(turns), encoder, 512, truncate=False)
    assert sum(sizes) < 400_000


def test_cut_gives_the_tokens_and_the_digest_of_the_whole_row(encoder, tmp_path, monkeypatch):
    rng, image, shortened = random.Random(0), inspect_image(draw(tmp_path / "0.png", 0)), 0

    def words():
        return " ".join(rng.choices(["red", "one", "7", "é,"], k=rng.choice([1, 1, 5, 2000])))

    def outcome(row, least_size):
        monkeypatch.setattr(truncation, "_LEAST_SIZE", least_size)
        try:
            fitted = fit(row, encoder, 80, truncate=True)
        except BadRow:
            return None, False
        again = encoder.encode(fitted.row).head(len(fitted.encoded))
        tokens = again.input_ids.tolist(), again.supervised.tolist(), fitted.row.images
        return (tokens, Entry.from_encoded(*fitted).content), fitted.row is not fitted.whole

    for number in range(40):
        shown = [None] * (encoder.spec.reads_images and number % 2)
        turns = [turn for _ in range(rng.randint(1, 4)) for turn in ([*shown, words()], words())]
        row = as_example(turns, [image] * 4) if number % 5 else Row("here", (Turn.of("document", words() * 3),))
        (found, was_shortened), (expected, _) = outcome(row, 100), outcome(row, 10**9)
        assert found == expected
        shortened += was_shortened
    assert shortened > 1
