"""The loss and the gradients of TRL's own trainers, on the same tokens and weights."""

import pytest
import torch
import transformers
from datasets import Dataset, Image
from peft import PeftModel
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from tests.support import rewards
from tests.support.data import read_jsonl, write_jsonl
from tests.support.reference import relative_error, stock_batch
from tests.support.runs import make_settings
from tests.support.steps import one_step

ONE_STEP = {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0.0, "use_cpu": True, "bf16": False}
QUIET = {"save_strategy": "no", "report_to": "none", "gradient_checkpointing": False, "disable_tqdm": True}


class Catch(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        named = model.get_base_model().named_parameters()
        self.gradients = {name: weight.grad.clone() for name, weight in named if weight.grad is not None}


def stock_model(tiny_model, module, folder):
    module.save(folder)
    base = transformers.AutoModelForImageTextToText.from_pretrained(tiny_model)
    return PeftModel.from_pretrained(base, folder, is_trainable=True), transformers.AutoProcessor.from_pretrained(
        folder
    )


def assert_same_step(trainer, module, gradients):
    # TRL copies a given adapter as its reference. Ours started at zero, and was moved afterwards.
    for name, weight in trainer.model.named_parameters():
        if "lora_B.ref" in name:
            weight.data.zero_()
    trainer.add_callback(catch := Catch())
    assert module.latest_metrics["loss"] == pytest.approx(trainer.train().training_loss, rel=1e-4)
    assert catch.gradients.keys() == gradients.keys()
    assert max(relative_error(gradients[name], catch.gradients[name]) for name in gradients) < 1e-4


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"fast__plain": True, "data__mbs": 2}, {}),
        ({"objective__dpo_loss": "ipo", "objective__beta": 0.3}, {"loss_type": ["ipo"], "beta": 0.3}),
        ({"objective__sft_weight": 0.5, "data__mbs": 3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
)
def test_dpo(tiny_model, pairs, tmp_path, ours, theirs):
    module, gradients = one_step(make_settings(tiny_model, pairs, objective__name="dpo", **ours))
    model, processor = stock_model(tiny_model, module, tmp_path)
    rows = read_jsonl(pairs)
    sides = [row | {"answer": row[side]} for side in ("chosen", "rejected") for row in rows]
    batch = stock_batch(processor, sides, pairs.parent)
    batch["completion_mask"] = (batch.pop("labels") != -100).long()
    trainer = DPOTrainer(
        model,
        args=DPOConfig(str(tmp_path), **ONE_STEP, **QUIET, **theirs),
        train_dataset=Dataset.from_list([{"prompt": "", "chosen": "", "rejected": "", "images": []}]),
        data_collator=lambda _: batch,
        processing_class=processor,
    )
    assert_same_step(trainer, module, gradients)
    logged = trainer.state.log_history[-1]
    assert module.latest_metrics["reward_margin"] == pytest.approx(logged["rewards/margins"], rel=1e-4)
    assert module.latest_metrics["reward_accuracy"] == pytest.approx(logged["rewards/accuracies"])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"fast__plain": True, "data__mbs": 3, "objective__temperature": 1.5}, {"temperature": 1.5}),
        ({"objective__beta": 0.2, "objective__temperature": 1.5}, {"beta": 0.2, "temperature": 1.5}),
        ({"objective__train_cut_answers": False}, {"mask_truncated_completions": True}),
    ],
)
def test_grpo(tiny_model, prompts, tmp_path, ours, theirs):
    rows = [row | {"image": str(prompts.parent / row["image"])} for row in read_jsonl(prompts) if row["image"]]
    functions, size, limit = [rewards.equal_on_colour, rewards.short_where_asked], 4, 60
    settings = make_settings(tiny_model, write_jsonl(tmp_path / "rows.jsonl", rows), objective__name="grpo", **ours)
    settings.objective.rewards = [rewards.named(functions[0]), rewards.named(functions[1]) + "=0.5"]
    settings.objective.generations, settings.objective.max_new_tokens = size, limit
    rows[2]["terse"] = False  # so that one group's rewards are equal
    write_jsonl(tmp_path / "rows.jsonl", rows)
    module, gradients = one_step(settings)
    groups, rows = module.objective.groups, [rows[number] for number in module.data.sampler.rows_of(0)]
    assert {group.has_equal_rewards for group in groups} == {True, False}
    assert {answer.finished for group in groups for answer in group.answers} == {True, False}

    class GivenAnswers(GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            answers = [answer for group in groups for answer in group.answers]
            return [answer.token_ids + [answer.end_token] * answer.finished for answer in answers], None, None

    def as_it_was_read(function):
        """TRL's own decoding leaves out special tokens, and keeps the spaces around an answer."""

        def reward(prompts, completions, terse, **_):
            texts = [[{"content": answer.text}] for group in groups for answer in group.answers]
            own = [slice(start, start + size) for start in range(0, len(texts), size)]
            return [v for s in own for v in function(texts[s], prompts=prompts[s], terse=terse[s])]

        reward.__name__ = function.__name__
        return reward

    model, processor = stock_model(tiny_model, module, tmp_path / "adapter")
    processor.tokenizer.eos_token = "<end_of_utterance>"
    asked = [{"prompt": [{"role": "user", "content": row["question"]}], **row} for row in rows]
    drawing = {"num_generations": size, "max_completion_length": limit, "reward_weights": [1, 0.5]}
    batches = {"per_device_train_batch_size": size * len(rows), "shuffle_dataset": False}
    trainer = GivenAnswers(
        model,
        list(map(as_it_was_read, functions)),
        GRPOConfig(str(tmp_path), **ONE_STEP, **QUIET, **drawing, **batches, **theirs),
        Dataset.from_list(asked).cast_column("image", Image()),
        processing_class=processor,
    )
    trainer.eos_token_ids = sorted({answer.end_token for group in groups for answer in group.answers} - {None})
    assert_same_step(trainer, module, gradients)
    logged = trainer.state.log_history[-1]
    assert module.latest_metrics["reward"] == pytest.approx(logged["reward"], rel=1e-4)
    assert module.latest_metrics["equal_groups"] == pytest.approx(logged["frac_reward_zero_std"])
    assert module.latest_metrics.get("kl", 0) == pytest.approx(logged.get("kl", 0), rel=1e-4)
    assert not torch.cat([gradient.flatten() for gradient in gradients.values()]).eq(0).all()
