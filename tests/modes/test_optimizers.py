"""Optimizers by name."""

import pytest
import torch
from torch import nn
from transformers.training_args import OptimizerNames

from tests.modes.support import stopped_copy
from tests.support.runs import assert_same_run, make_settings, run_here
from vlm_finetune.config.training import OPTIMIZERS, SYNONYMS
from vlm_finetune.training.optimization import make_optimizer


@pytest.mark.parametrize("name", [*OPTIMIZERS, *SYNONYMS])
def test_each_descends_and_keeps_the_state_that_its_name_says(name):
    settings = make_settings("model", "rows", optimizer__name=name, optimizer__lr=0.01)
    settings.validate()
    weight = nn.Parameter(torch.ones(64, 64))
    optimizer = make_optimizer({"weight": weight}, settings)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert (weight < 0.995).all()
    dtypes = {value.dtype for value in optimizer.state[weight].values() if torch.is_tensor(value)}
    assert (torch.uint8 in dtypes) == ("8bit" in name)
    assert getattr(optimizer, "is_paged", False) == name.startswith("paged")
    assert optimizer.param_groups[0]["weight_decay"] == 0


def test_names_are_those_of_transformers():
    assert {*OPTIMIZERS, *SYNONYMS} - {name.value for name in OptimizerNames} <= {"adam", "adamw", "adamw_hf"}


@pytest.mark.parametrize(("extra", "fused"), [({}, True), ({"foreach": True}, None), ({"fused": False}, False)])
def test_adamw_is_fused_unless_told_otherwise(extra, fused):
    optimizer = make_optimizer(
        {"weight": nn.Parameter(torch.ones(1))}, make_settings("model", "rows", optimizer__extra=extra)
    )
    assert optimizer.defaults["fused"] is fused


@pytest.mark.parametrize(
    "more",
    [
        ("--set", "optimizer.name=paged_adamw_8bit", "--set", "optimizer.min_8bit_size=1", "--use-4bit"),
        ("--set", "optimizer.name=adafactor"),
    ],
)
def test_resumes_exactly(flags, on_one_device, tmp_path, more):
    run = stopped_copy(on_one_device(*more), tmp_path / "run", step=2)
    assert run_here(*flags(run, *more, "--resume")) == 0
    assert_same_run(run, on_one_device(*more), tolerance=1e-6)
