"""The public classes under a Trainer of the user's own."""

import pytest
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.data import read_jsonl
from tests.support.reference import relative_error, stock_batch
from tests.support.runs import make_settings
from tests.support.steps import quiet_trainer
from vlm_finetune import FinetuneDataModule, FinetuneModule, UserError
from vlm_finetune.utils.errors import RunError
from vlm_finetune.utils.isolation import isolated


def fit(settings, ckpt_path=None, **arguments):
    module = FinetuneModule(settings)
    quiet_trainer(**arguments).fit(module, FinetuneDataModule(settings), ckpt_path=ckpt_path)
    return module


def test_steps_equal_a_plain_loop_with_clipping_and_linear_decay(tiny_model, dataset, tmp_path):
    fit(make_settings(tiny_model, dataset, optimizer__lr=0.0), max_steps=1).save(tmp_path / "start")
    fit(make_settings(tiny_model, dataset, data__gbs=16, data__mbs=3, optimizer__lr=2e-4), max_epochs=4).save(
        tmp_path / "ours"
    )

    base = AutoModelForImageTextToText.from_pretrained(tiny_model)
    model = PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True)
    batch = stock_batch(AutoProcessor.from_pretrained(tiny_model), read_jsonl(dataset), dataset.parent)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0)
    for step in range(4):
        optimizer.param_groups[0]["lr"] = 2e-4 * (1 - step / 4)
        optimizer.zero_grad()
        model(**batch).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(weights, 1.0) > 1
        optimizer.step()
    model.save_pretrained(tmp_path / "stock")

    ours, stock = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "stock"))
    assert max(relative_error(ours[name], stock[name]) for name in stock) < 1e-4


def test_lightnings_own_checkpoints_hold_no_frozen_weight_and_resume(tiny_model, dataset, tmp_path):
    settings = make_settings(tiny_model, dataset, data__gbs=4, lora__dropout=0.2)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    whole = fit(settings, max_epochs=2, callbacks=[saver], enable_checkpointing=True)
    assert all("lora_" in name for name in torch.load(tmp_path / "step=3.ckpt")["state_dict"])
    resumed = fit(settings, tmp_path / "step=3.ckpt", max_epochs=2)
    assert resumed.global_step == whole.global_step == 8
    torch.testing.assert_close(resumed.trainable(), whole.trainable())


def test_trainer_precision_is_refused(tiny_model, dataset):
    with pytest.raises(UserError, match=r"settings\.model\.precision"):
        fit(make_settings(tiny_model, dataset), max_steps=1, precision="bf16-true")


class Poison(Callback):
    """Makes one gradient infinite in the given steps, and keeps the weights from before each step."""

    def __init__(self, *steps):
        self.steps, self.before = steps, []

    def on_train_start(self, trainer, module):
        self.module, weight = module, next(iter(module.trainable().values()))
        weight.register_hook(lambda gradient: gradient + (torch.inf if trainer.global_step + 1 in self.steps else 0))

    def on_train_batch_start(self, trainer, module, *_):
        self.before.append({name: weight.detach().clone() for name, weight in module.trainable().items()})


def test_gradient_that_is_not_finite_never_reaches_the_weights(tiny_model, dataset):
    poison = Poison(2)
    with pytest.raises(RunError, match=r"Step 2 .*Its rows: (.*rows\.jsonl:\d+){4}\.$"):
        fit(make_settings(tiny_model, dataset, data__gbs=4), max_steps=4, callbacks=[poison])
    torch.testing.assert_close(poison.module.trainable(), poison.before[1], rtol=0, atol=0)


def test_fp16_skips_an_overflow_and_goes_on(tiny_model, dataset):
    poison = Poison(7)
    module = fit(make_settings(tiny_model, dataset, model__precision="fp16"), max_steps=9, callbacks=[poison])
    name = next(iter(module.trainable()))
    changed = [not torch.equal(poison.before[step][name], poison.before[step + 1][name]) for step in (5, 6, 7)]
    assert changed == [True, False, True]
    assert module.global_step == 9


def test_a_second_trainer_brings_its_own_strategy(tiny_model, dataset):
    """If torch synced each backward pass, ranks with unequal numbers of passes would wait for ever."""
    settings, syncs = make_settings(tiny_model, dataset), []
    settings.fast.plain = True
    module = FinetuneModule(settings)
    quiet_trainer(max_steps=1).fit(module, FinetuneDataModule(settings))
    watch = LambdaCallback(
        on_before_backward=lambda trainer, *_: syncs.append(trainer.strategy.model.require_backward_grad_sync)
    )
    with isolated():
        quiet_trainer(max_steps=1, strategy="ddp", devices=1, callbacks=[watch]).fit(
            module, FinetuneDataModule(settings)
        )
    assert set(syncs) == {False}


def test_forward_gives_transformers_loss_and_a_later_validation_gets_the_same_batches(tiny_model, dataset):
    settings = make_settings(tiny_model, dataset, data__eval_dataset=str(dataset), data__gbs=16, optimizer__lr=0.0)
    module = fit(settings, max_steps=1)
    assert "packing" in module.network.path
    (step,) = module.data.val_dataloader()
    log_probs = torch.cat([module(micro_batch) for micro_batch in step.micro_batches])
    batch = stock_batch(AutoProcessor.from_pretrained(tiny_model), read_jsonl(dataset), dataset.parent)
    expected = AutoModelForImageTextToText.from_pretrained(tiny_model)(**batch).loss.item()
    assert -log_probs.mean().item() == pytest.approx(expected, rel=1e-5)

    data, module.latest_metrics = FinetuneDataModule(settings), {}
    quiet_trainer(max_steps=1).validate(module, data, verbose=False)
    assert data.plan.packed
    assert module.latest_metrics["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_module_of_the_users_own_gets_a_new_order_in_each_epoch(tiny_model, dataset):
    class Own(LightningModule):
        def training_step(self, step):
            seen.append(step.row_numbers)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

        def transfer_batch_to_device(self, step, *_):
            return step

    data, seen = FinetuneDataModule(make_settings(tiny_model, dataset, data__gbs=4)), []
    quiet_trainer(max_epochs=2).fit(Own(), data)
    assert seen == [data.sampler.rows_of(step).tolist() for step in range(8)]
    assert seen[:4] != seen[4:]
