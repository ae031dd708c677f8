"""A mixture of experts holds them in fused tensors, which are no linear layers."""

import pytest

from tests.families.test_every_family import IMAGE_ROWS, TEXT_ROWS
from tests.support.data import write_jsonl
from tests.support.families import save_tiny_qwen3_vl_moe
from tests.support.runs import make_settings
from tests.support.steps import one_step
from tests.support.stock import FRAMES, step_equals_stock
from vlm_finetune.commands.check.plan import plan_facts
from vlm_finetune.engine.fast_path import PARTS
from vlm_finetune.models.loading import outline_model
from vlm_finetune.models.spec import load_spec

NAME, ROWS = "qwen3_vl_moe", IMAGE_ROWS[:3] + TEXT_ROWS[:1]


@pytest.mark.parametrize(
    ("name", "others"),
    [
        (NAME, set()),
        (
            "qwen3_5_moe",
            {f"linear_attn.{n}" for n in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")}
            | {f"shared_expert.{n}_proj" for n in ("gate", "up", "down")},
        ),
    ],
)
def test_default_lora_leaves_the_routed_experts_and_the_routers(model_of, name, others):
    settings = make_settings(model_of(name), "unused")
    outline = outline_model(load_spec(settings.model), settings)
    trained = {".".join(path.split(".")[-5:-3]) for path, each in outline.named_parameters() if each.requires_grad}
    assert trained == {f"self_attn.{letter}_proj" for letter in "qkvo"} | others


def test_lora_on_the_experts(model_of, folder):
    extra = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    module, gradients = step_equals_stock(model_of(NAME), FRAMES[NAME], ROWS, folder, lora__extra=extra)
    assert module.network.path.on == list(PARTS)
    assert sum(each.any() for name, each in gradients.items() if ".experts." in name) == 8


def test_the_loss_has_no_balancing_term_whatever_the_config_says(model_of, folder):
    """It is a product of means over a pass, so it would change with the rows that share one."""
    asking = save_tiny_qwen3_vl_moe(folder / "model", output_router_logits=True, router_aux_loss_coef=1.0)
    rows = write_jsonl(folder / "rows.jsonl", ROWS)
    usual, _ = one_step(make_settings(model_of(NAME), rows, fast__plain=True))
    for plain in (False, True):
        module, _ = one_step(make_settings(asking, rows, fast__plain=plain))
        assert module.latest_metrics["loss"] == pytest.approx(usual.latest_metrics["loss"], rel=1e-4)


def test_4_bits_leave_the_experts_whole_and_the_plan_says_so(model_of, folder):
    rows = write_jsonl(folder / "rows.jsonl", ROWS)
    fast, plain = (
        one_step(make_settings(model_of(NAME), rows, model__use_4bit=True, fast__plain=plain))[0]
        for plain in (False, True)
    )
    assert fast.network.path.on == list(PARTS)
    assert fast.latest_metrics["loss"] == pytest.approx(plain.latest_metrics["loss"], rel=1e-4)
    kinds = {name.split(".")[-2]: type(each).__name__ for name, each in fast.network.base.named_parameters()}
    assert (kinds["base_layer"], kinds["experts"]) == ("Params4bit", "Parameter")
    plan = plan_facts(fast.data, outline_model(fast.data.encoder.spec, fast.settings))
    assert any("--use-4bit cannot quantise the experts" in text for _, text in plan)
