"""Liger's kernels, under Triton's interpreter."""

import pytest

from tests.modes.liger_recipe import RECIPE, interpreted
from tests.modes.support import ADAPTER, FULL, MODEL
from tests.support.data import write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import assert_same_run, run_here, run_process, train_flags


@pytest.mark.parametrize(
    ("family", "mode", "gate"), [("qwen2_vl", (), "swiglu"), ("gemma3", (*FULL, "--freeze-vision"), "geglu")]
)
def test_kernels_give_the_stock_run_on_the_fast_path(dataset, summary, tmp_path, family, mode, gate):
    model = BUILDERS[family](tmp_path / "model")
    image = str(dataset.parent / "0.png")
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"image": image, "question": "one", "answer": a} for a in ("no", "yes")]
    )
    more = [*mode, "--max-steps", 2, "--train-on", "all"]  # so that the rows share labels
    assert run_here(*train_flags(model, rows, tmp_path / "stock", *more, "--plain")) == 0
    words = train_flags(model, rows, tmp_path / "liger", *more, "--use-liger", *RECIPE)
    process = run_process(*words, **interpreted(tmp_path / "launches"))
    assert process.returncode == 0, process.stderr
    assert "left out" not in process.stdout + process.stderr
    assert_same_run(tmp_path / "liger", tmp_path / "stock", weights=MODEL if mode else ADAPTER)
    assert len(summary(tmp_path / "liger")["fast_path"]) == 4
    launched = (tmp_path / "launches").read_text()
    for kernel in ("rms_norm_forward", "rms_norm_backward", gate, "cross_entropy"):
        assert kernel in launched
