"""The examples of docs/extending.md, as they stand on the page, on a tiny model."""

import json
import re
import shlex
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.data import draw, write_jsonl
from tests.support.reference import stock_batch
from tests.support.runs import ROOT, column, run_here

PAGE = (ROOT / "docs/extending.md").read_text(encoding="utf-8").replace("\\\n", " ")
ROWS = [
    {"image": f"{n}.png", "question": "What is it?", "answer": answer} for n, answer in enumerate(["red", "one two"])
]


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    """Save each example file, run each command, and return the folder of the runs. `usual` has no code of the user."""
    with chdir(tmp_path_factory.mktemp("extending")):
        for number in range(len(ROWS)):
            draw(Path(f"{number}.png"), number)
        write_jsonl(Path("rows.jsonl"), ROWS)
        for name, source in re.findall(r"^```python\n# (\w+\.py)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
            Path(name).write_text(source)
        commands = re.findall(r"^python -m vlm_finetune (.*)$", PAGE, re.MULTILINE)
        for words in map(shlex.split, [*commands, "--dataset rows.jsonl --output-dir runs/usual"]):
            small = ["--max-new-tokens", 2] if words[0] == "evaluate" else ["--model", tiny_model, "--max-steps", 2]
            assert run_here(*words, *small, "--precision", "fp32", "--accelerator", "cpu") == 0, words
        return Path("runs").absolute()


def first(runs, name, metric):
    return column(runs / name, metric)[0]


def test_the_transform_changes_the_questions(runs):
    answers = json.loads((runs / "transform/evaluation.json").read_text())["answers"]
    assert {answer["question"] for answer in answers} == {"Please answer briefly. What is it?"}
    assert first(runs, "transform", "tokens") > first(runs, "usual", "tokens")


def test_the_augmentation_changes_only_the_pixels(runs):
    assert first(runs, "augment", "tokens") == first(runs, "usual", "tokens")
    assert first(runs, "augment", "loss") != pytest.approx(first(runs, "usual", "loss"), rel=1e-5)


def test_the_collate_fn_also_trains_the_questions(runs):
    assert first(runs, "collate", "supervised_tokens") > first(runs, "usual", "supervised_tokens")


def test_the_optimizer_and_the_schedule_set_the_rate(runs):
    assert column(runs / "optimize", "lr") == [1e-4, 5e-5]


def test_the_objective_gives_the_focal_loss_of_the_stock_logits(runs, tiny_model):
    batch = stock_batch(AutoProcessor.from_pretrained(runs / "focal/adapter"), ROWS, runs.parent)
    labels = batch.pop("labels")[:, 1:]
    with torch.no_grad():
        logits = AutoModelForImageTextToText.from_pretrained(tiny_model)(**batch).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(logits[labels != -100], labels[labels != -100], reduction="none")
    expected = ((1 - (-losses).exp()) ** 2 * losses).mean().item()
    assert first(runs, "focal", "loss") == pytest.approx(expected, rel=1e-4)
    assert expected != pytest.approx(first(runs, "usual", "loss"), rel=1e-3)


def test_the_family_sets_the_saved_processor(runs):
    assert not AutoProcessor.from_pretrained(runs / "family/adapter").image_processor.do_image_splitting
    assert first(runs, "family", "tokens") < first(runs, "usual", "tokens")
