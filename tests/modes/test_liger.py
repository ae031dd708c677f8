"""Liger's kernels, under Triton's interpreter."""

import pytest

from tests.modes.liger_recipe import RECIPE, interpreted
from tests.modes.support import ADAPTER, FULL, MODEL
from tests.support.data import write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import assert_same_run, run_here, run_process, train_flags

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "mode", "kernels"),
    [("qwen2_vl", (*FULL, "--freeze-vision"), ["swiglu", "cross_entropy"]), ("gemma3", ("--plain",), ["geglu"])],
)
def test_kernels_give_the_stock_step(dataset, summary, tmp_path, family, mode, kernels):
    """The interpreter takes milliseconds for each token in each kernel, so this is one step of two short rows."""
    model, plain = BUILDERS[family](tmp_path / "model"), "--plain" in mode
    row = {"question": "one"} if plain else {"image": str(dataset.parent / "0.png"), "question": "one"}
    rows = write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": answer} for answer in ("no no", "no yes")])
    more = [*mode, "--max-steps", 1, "--max-image-tokens", 4, "--set", "optimizer.eps=1e-4"]
    more += ["--image-column", ""] * plain
    assert run_here(*train_flags(model, rows, tmp_path / "stock", *more, "--plain")) == 0
    words = train_flags(model, rows, tmp_path / "liger", *more, "--use-liger", *RECIPE)
    process = run_process(*words, **interpreted(tmp_path / "launches"))
    assert process.returncode == 0, process.stderr
    assert_same_run(tmp_path / "liger", tmp_path / "stock", weights=ADAPTER if plain else MODEL)
    assert len(summary(tmp_path / "liger")["fast_path"]) == (0 if plain else 4)
    launched = (tmp_path / "launches").read_text()
    for kernel in ("rms_norm_forward", "rms_norm_backward", *kernels):
        assert kernel in launched


def test_cross_entropy_weighs_each_label_as_dpo_asks(tiny_model, tmp_path):
    pair = {"question": "one", "chosen": "no", "rejected": "yes"}
    rows = write_jsonl(tmp_path / "pairs.jsonl", [pair])
    more = ["--objective", "dpo", "--image-column", "", "--max-steps", 1, "--set", "optimizer.eps=1e-4"]
    assert run_here(*train_flags(tiny_model, rows, tmp_path / "stock", *more, "--plain")) == 0
    words = train_flags(tiny_model, rows, tmp_path / "liger", *more, "--use-liger", *RECIPE)
    process = run_process(*words, **interpreted(tmp_path / "launches"))
    assert process.returncode == 0, process.stderr
    assert_same_run(tmp_path / "liger", tmp_path / "stock")
    assert "cross_entropy" in (tmp_path / "launches").read_text()
