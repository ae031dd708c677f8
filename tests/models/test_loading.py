"""The steps of loading: one base serves several adapters, and a sharded model is filled like a whole one."""

import copy
from importlib.util import find_spec

import pytest
import torch

from tests.support.ranks import train_on_ranks
from tests.support.runs import column, make_settings, run_here, train_flags
from vlm_finetune.models.loading import build_model, load_training_base
from vlm_finetune.models.spec import load_spec


def test_one_base_is_adapted_several_times_and_stays_unchanged(tiny_model):
    settings = make_settings(tiny_model, "unused")
    spec = load_spec(settings.model)
    base = load_training_base(spec, settings, torch.float32)
    before = copy.deepcopy(base.state_dict())
    for values, shares_memory in [
        ({"lora__rank": 2, "model__train_connector": True, "model__gradient_checkpointing": True}, True),
        ({"lora__rank": 2, "lora__extra": {"init_lora_weights": "olora"}}, False),
        ({"model__full": True}, False),
        ({"lora__rank": 4}, True),
    ]:
        settings = make_settings(tiny_model, "unused", **values)
        model = build_model(spec, settings, torch.float32, base=base)
        fresh = build_model(spec, settings, torch.float32)
        torch.testing.assert_close(model.state_dict(), fresh.state_dict(), rtol=0, atol=0)
        assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in fresh.parameters()]
        addresses = {each.get_input_embeddings().weight.data_ptr() for each in (model, base)}
        assert (len(addresses) == 1) == shares_memory
        for parameter in model.parameters():  # as training would
            if parameter.requires_grad:
                parameter.data.add_(1)
        torch.testing.assert_close(base.state_dict(), before, rtol=0, atol=0)
    assert not any(getattr(module, "gradient_checkpointing", False) for module in base.modules())


@pytest.fixture(scope="module")
def earlier(tiny_model, dataset, tmp_path_factory):
    """A run whose adapter has frozen matrices, which FSDP2 shards, and a whole module."""
    folder = tmp_path_factory.mktemp("earlier")
    lora = "--set", "lora.init_lora_weights=mica", "--set", "lora.rank=4", "--train-connector"
    more = "--plain", "--max-steps", 2, "--lr", 0.03, "--eval-dataset", dataset
    assert run_here(*train_flags(tiny_model, dataset, folder, *lora, *more)) == 0
    return folder


@pytest.mark.parametrize("strategy", ["fsdp2", "deepspeed"])
def test_sharded_model_is_filled_with_the_earlier_adapter(earlier, tiny_model, dataset, tmp_path, strategy):
    if strategy == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    all_rows_once = "--plain", "--max-steps", 1, "--gbs", 64
    flags = train_flags(tiny_model, dataset, tmp_path, "--init-from", earlier, "--strategy", strategy, *all_rows_once)
    train_on_ranks(2, *flags)
    assert column(tmp_path, "loss") == pytest.approx(column(earlier, "val_loss")[-1:], rel=1e-5)
