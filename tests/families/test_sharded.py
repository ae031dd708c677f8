"""FSDP2 on two ranks has the loss and the answers of one device, where one rank may have images and the other none."""

import pytest

from tests.support.data import chat, write_jsonl
from tests.support.families import VISION_BUILDERS
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, column, run_here, train_flags


@pytest.mark.parametrize("name", ["mllama", "qwen3_vl", "t5"])
def test_fsdp2(model_of, folder, name):
    rows = [chat("Say hi.", "Hi!"), chat("Say no.", "no no no"), chat("one", "two"), chat("How many?", "three")]
    if name in VISION_BUILDERS:
        rows += [
            chat([None, "one"], "red", images=["0.png"]),
            chat([None, None, "no"], "blue", images=["1.png", "2.png"]),
        ]
    dataset = write_jsonl(folder / "rows.jsonl", rows)
    validation = ["--eval-dataset", dataset, "--val-scores", "--set", "evaluation.max_new_tokens=4", "--disable-ckpt"]

    def flags(run):
        return train_flags(model_of(name), dataset, folder / run, "--gbs", 3, "--epochs", 1, *validation)

    assert run_here(*flags("one")) == 0
    train_on_ranks(2, *flags("two"), "--strategy", "fsdp2")
    assert_same_run(folder / "two", folder / "one")
    (error_rate,) = column(folder / "one", "val_cer")
    assert column(folder / "two", "val_cer") == [pytest.approx(error_rate)]
