"""The real SmolVLM-256M-Instruct, which these tests download."""

import json
import os
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.data import read_jsonl
from tests.support.llama_cpp import chat, converter_or_skip, printed_command
from tests.support.reference import stock_batch
from tests.support.runs import column, run_here
from vlm_finetune import Predictor
from vlm_finetune.data.demo import builtin_file

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    """Its first steps, on 8 of the 40 labels."""
    run = tmp_path_factory.mktemp("quickstart") / "run"
    flags = ["--split", "train[:32]", "--val-fraction", 0, "--eval-split", "train[:3]", "--max-steps", 12]
    with redirect_stdout(StringIO()) as printed, patch.dict(os.environ):
        assert run_here(*flags, "--precision", "fp32", "--output-dir", run) == 0
    assert "Exact match" in printed.getvalue()
    return run


def test_a_slice_of_the_quickstart(quickstart, tmp_path):
    assert len(json.loads((quickstart / "summary.json").read_text())["fast_path"]) == 4

    parcels = builtin_file("builtin:parcels", tmp_path)
    batch = stock_batch(AutoProcessor.from_pretrained(quickstart / "adapter"), read_jsonl(parcels)[:3], parcels.parent)
    assert batch["pixel_values"].shape[:2] == (3, 1)
    base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        before = base(**batch).loss.item()
        after = PeftModel.from_pretrained(base, quickstart / "adapter")(**batch).loss.item()
    assert after == pytest.approx(column(quickstart, "val_loss")[-1], rel=1e-4)
    assert after < before / 2


def test_llama_cpp_gives_the_tuned_models_answers(quickstart, tmp_path, capsys):
    converter_or_skip()
    assert run_here("export", quickstart, "--format", "gguf", "--check-rows", 2, "--output", tmp_path / "gguf") == 0
    printed = capsys.readouterr()
    assert "which it tells apart" in printed.out
    assert "Warning" not in printed.err

    parcels = builtin_file("builtin:parcels", tmp_path)
    # Two unseen labels. So few steps have not taught which van serves a zone, and that answer is a toss-up.
    unseen = [row for row in read_jsonl(parcels)[-8:] if "van" not in row["question"]]
    rows = [row | {"image": parcels.parent / row["image"]} for row in unseen]
    with chat(printed_command(printed.out)) as ask:
        replies = [ask(row["image"], row["question"], max_tokens=12)["choices"][0] for row in rows]
    answers = [reply["message"]["content"].strip() for reply in replies]
    assert answers == Predictor(quickstart).predict([row | {"image": str(row["image"])} for row in rows])
    assert answers == [row["answer"] for row in rows]  # the base model answers in sentences
    assert answers[:3] != answers[3:]
    assert {reply["finish_reason"] for reply in replies} == {"stop"}
