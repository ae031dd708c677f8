"""A part that disagrees with the stock forward pass is switched off, and the loss stays right."""

import pytest
import torch

from tests.support.runs import make_settings
from tests.support.steps import one_step
from vlm_finetune.models.families import FAMILIES
from vlm_finetune.models.families.idefics import Idefics


class RenamedArgument(Idefics):
    def feature_inputs(self, model, input_ids, images):
        return {"image_hidden_states": torch.cat([image["embeds"] for image in images])}


class WrongPositions(Idefics):
    def positions(self, model, input_ids, images):
        return 2 * super().positions(model, input_ids, images)


class WrongLogitScale(Idefics):
    def finish_logits(self, config, logits):
        return 1.01 * logits


class Raises(Idefics):
    def positions(self, model, input_ids, images):
        raise KeyError("grid")


@pytest.mark.parametrize(
    ("family", "left_on", "reason"),
    [
        (RenamedArgument, ["sparse_logits"], "differ from the stock forward pass"),
        (WrongPositions, ["vision_cache", "sparse_logits"], "differ from the stock forward pass"),
        (WrongLogitScale, ["vision_cache", "packing", "shared_prefix"], "differ from the stock forward pass"),
        (Raises, ["vision_cache", "sparse_logits"], "KeyError"),
    ],
)
def test_wrong_part_is_switched_off(tiny_model, dataset, monkeypatch, family, left_on, reason):
    stock, _ = one_step(make_settings(tiny_model, dataset, fast__plain=True))
    monkeypatch.setitem(FAMILIES, "idefics3", family)
    module, _ = one_step(make_settings(tiny_model, dataset))
    assert module.network.path.on == left_on
    assert all(reason in why for why in module.network.path.off.values())
    assert module.figures["loss"] == pytest.approx(stock.figures["loss"], rel=1e-4)


def test_dropout_does_not_disturb_the_comparison(tiny_model, dataset):
    module, _ = one_step(make_settings(tiny_model, dataset, lora__dropout=0.5))
    assert not module.network.path.off
    assert module.network.base.get_decoder().training
    assert not module.network.base.model.vision_model.training
