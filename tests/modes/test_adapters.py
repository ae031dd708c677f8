"""The connector beside LoRA, and PEFT's other options."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.modes.support import ADAPTER
from tests.support.families import VISION_BUILDERS
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, column, make_settings
from vlm_finetune import FinetuneDataModule
from vlm_finetune.engine.network import Network
from vlm_finetune.models.anatomy import connector_names
from vlm_finetune.models.loading import load_base_model, outline_model, unwrap
from vlm_finetune.models.spec import load_spec

DORA = ("--set", "lora.use_dora=true")
RSLORA = ("--set", "lora.use_rslora=true")
WHOLE = ("--set", "lora.modules_to_save=lm_head,embed_tokens")
CONNECTOR = ("--train-connector",)
TOGETHER = (*DORA, *RSLORA, *WHOLE, "--train-vision-layers", 1)
CONNECTORS = {
    "idefics3": ["model.connector"],
    "qwen2_vl": ["model.visual.merger"],
    "llava": ["model.multi_modal_projector"],
    "gemma3": ["model.multi_modal_projector"],
    "gemma4": ["model.embed_vision"],
    "mllama": ["model.multi_modal_projector"],
    "qwen3_vl": ["model.visual.merger", *(f"model.visual.deepstack_merger_list.{n}" for n in (0, 1))],
}


@pytest.mark.parametrize("family", CONNECTORS)
def test_the_connector_is_found(tmp_path, family):
    settings = make_settings(VISION_BUILDERS[family](tmp_path), "rows", model__full=True)
    assert connector_names(unwrap(outline_model(load_spec(settings.model), settings))) == CONNECTORS[family]


@pytest.mark.parametrize(
    ("mode", "saved"), [(DORA, "magnitude"), (RSLORA, "lora_B"), (WHOLE, "lm_head"), (CONNECTOR, "connector")]
)
def test_stock_peft_reloads_what_was_trained(on_one_device, tiny_model, dataset, mode, saved):
    run = on_one_device(*mode)
    assert any(saved in name for name in load_file(run / ADAPTER))
    assert column(run, "loss")[1:] != pytest.approx(column(on_one_device(), "loss")[1:], rel=1e-4)
    data = FinetuneDataModule(make_settings(tiny_model, dataset))
    base = load_base_model(data.encoder.spec, data.settings.model, torch.float32)
    network = Network(PeftModel.from_pretrained(base, run / "adapter"), data.encoder, torch.float32)
    with torch.no_grad():
        total = -network(network.collator()([data.encoder.encode(row) for row in data.splits[0].rows()])).sum()
    assert total / column(run, "val_supervised_tokens")[-1] == pytest.approx(column(run, "val_loss")[-1], rel=1e-4)


def test_a_trained_connector_keeps_the_whole_fast_path(on_one_device, summary):
    assert summary(on_one_device(*CONNECTOR))["fast_path"] == [
        "vision_cache",
        "packing",
        "shared_prefix",
        "sparse_logits",
    ]
    assert not any("vision_model" in name for name in load_file(on_one_device(*CONNECTOR) / ADAPTER))


@pytest.mark.parametrize(("strategy", "more"), [("fsdp2", ("--use-4bit",)), ("deepspeed", ())])
def test_one_run_when_sharded(flags, on_one_device, tmp_path, strategy, more):
    train_on_ranks(2, *flags(tmp_path, *TOGETHER, *more, "--strategy", strategy))
    assert_same_run(tmp_path, on_one_device(*TOGETHER, *more))
