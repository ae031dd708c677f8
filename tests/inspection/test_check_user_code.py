"""`check` names each piece of a user's own code, and tries it."""

import json

import pytest
import torch

from tests.support.runs import make_settings
from vlm_finetune import Objective, ObjectiveNeeds
from vlm_finetune.commands.check.check import check
from vlm_finetune.utils.errors import UserError


class KeepsClose(Objective):
    needs = ObjectiveNeeds(reference=True)

    def prepare(self, step, context):
        for batch, reference in zip(step.micro_batches, context.reference(step.micro_batches), strict=True):
            batch.extras["reference"] = reference
        return step

    def loss(self, log_probs, batch):
        return (log_probs - batch.extras["reference"]).square().sum() - log_probs.sum()


class ReadsTheModel(Objective):
    def prepare(self, step, context):
        self.weight = 1 / len(list(context.network.parameters()))
        return step

    def loss(self, log_probs, batch):
        return -self.weight * log_probs.sum()


class Misspelt(Objective):
    def loss(self, log_probs, batch):
        return -log_probs.summ()


class NotSummed(Objective):
    def loss(self, log_probs, batch):
        return -log_probs


def unchanged(value):
    return value


def broken(*arguments):
    return 1 / 0


def fails_on_several_rows(examples, processor):
    ids = processor.tokenizer("a b c", return_tensors="pt")["input_ids"] * (1 // (len(examples) == 1))
    return {"input_ids": ids, "labels": ids.clone()}


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.125)


@pytest.fixture
def checked(tiny_model, dataset, capsys):
    def run(as_json=False, **values):
        check(make_settings(tiny_model, dataset, **values), as_json, None, 0)
        return " ".join(capsys.readouterr().out.split())

    return run


def test_each_piece_is_named(checked):
    code = {"data__transform": unchanged, "data__augment": unchanged, "optimizer__factory": sgd}
    output = checked(objective__factory=KeepsClose, **code)
    for words in ("data.transform is unchanged", "data.augment is unchanged", "optimizer.factory is sgd"):
        assert words in output
    assert "objective.factory is KeepsClose" in output and "0.125" in output
    assert "--transform read 13 records" in output
    assert "Your code" not in checked()


def test_an_objective_that_needs_the_weights_is_tried_only_that_far(checked):
    found = json.loads(checked(as_json=True, objective__factory=ReadsTheModel))
    assert found["user_code"] == {"objective.factory": "ReadsTheModel"}


@pytest.mark.parametrize(
    ("setting", "code", "error"),
    [
        ("data__transform", broken, "ZeroDivisionError"),
        ("data__augment", broken, "ZeroDivisionError"),
        ("data__collate_fn", fails_on_several_rows, "ZeroDivisionError"),
        ("optimizer__factory", broken, "ZeroDivisionError"),
        ("schedule__factory", broken, "ZeroDivisionError"),
        ("objective__factory", Misspelt, "AttributeError"),
    ],
)
def test_an_error_is_shown_with_its_line(checked, tmp_path, setting, code, error):
    values = {setting: code}
    if setting == "data__collate_fn":
        (rows := tmp_path / "text.jsonl").write_text('{"question": "a", "answer": "b"}\n' * 3)
        values |= {"data__dataset": str(rows), "data__image_column": ""}
    with pytest.raises(UserError, match=rf"test_check_user_code.py:\d+: {error}"):
        checked(**values)


def test_a_loss_that_is_no_scalar_is_refused(checked):
    with pytest.raises(UserError, match=r"NotSummed\.loss must return a scalar"):
        checked(objective__factory=NotSummed)
