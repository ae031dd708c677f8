"""A user's own objective, optimizer and schedule, and the strategy for a Trainer of one's own."""

import signal
from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from tests.support import rewards
from tests.support.faults import fault
from tests.support.own_training import RECIPE, MeanMargin, OddSGD, halving, two_groups
from tests.support.ranks import run_ranks, train_on_ranks
from tests.support.runs import assert_same_run, column, make_settings, run_here, train_flags
from tests.support.steps import quiet_trainer
from vlm_finetune import FinetuneDataModule, FinetuneModule, Objective, ObjectiveNeeds, UserError, make_strategy
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO
from vlm_finetune.training.objectives import objective_of
from vlm_finetune.training.optimization import make_optimizer, make_scheduler

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def words(tiny_model, tmp_path_factory):
    pairs = rewards.pair_file(tmp_path_factory.mktemp("pairs"))
    return lambda run, *more: train_flags(
        tiny_model, pairs, run, *RECIPE, "--plain", "--max-steps", 4, "--save-every", 1, *more
    )


@pytest.fixture(scope="module")
def alone(words, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    assert run_here(*words(run)) == 0
    return run


def test_the_run_has_the_factories_rates_and_the_objectives_metrics_and_card(alone):
    assert column(alone, "lr") == [0.1, 0.05, 0.025, 0.0125]  # and not --lr
    assert column(alone, "loss")[0] == pytest.approx(np.log(2))
    assert column(alone, "steps_seen") == [1, 2, 3, 4]
    card = (alone / "adapter/README.md").read_text()
    assert "objective      'Mean margin, beta 2'\n" in card
    assert "rows, learning rates set by custom code\n" in card


def test_later_commands_know_the_objectives_needs_without_its_code(alone, tmp_path):
    objective = saved_settings(alone / "recipe.json").objective
    assert (objective.factory, objective.needs) == (None, MeanMargin.needs)
    assert run_here("evaluate", alone, "--dataset", saved_settings(alone / "recipe.json").data.dataset, "--plain") == 0
    assert '"prefers_chosen"' in next(alone.rglob("evaluation*.json")).read_text()
    with pytest.raises(UserError, match=r"its own objective \(Mean margin"):
        objective_of(saved_settings(alone / "recipe.json"))


def test_the_plan_describes_all_three(words, tmp_path, capsys):
    assert run_here("check", *words(tmp_path)) == 0
    plan = " ".join(capsys.readouterr().out.split())
    assert "Mean margin, beta 2" in plan
    assert "4 of 4 pairs" in plan
    assert "learning rates 0.1 and 0.4 from optimizer.factory (OddSGD) and not from --lr" in plan
    assert "schedule.factory (ExponentialLR)" in plan


def kill_and_resume(words, run, first, second, *more, **variables):
    killed = run_ranks(2, *words(run, "--strategy", first, *more), **fault("kill", step=3), **variables)
    assert killed.statuses[0] == -signal.SIGKILL, killed.output
    assert "after step 2" in train_on_ranks(2, *words(run, "--strategy", second, "--resume", *more), **variables)
    assert column(run, "steps_seen") == [1, 2, 3, 4]


def test_killed_under_ddp_and_resumed_under_fsdp2_it_is_the_same_run(words, alone, tmp_path):
    kill_and_resume(words, tmp_path, "ddp", "fsdp2")
    assert_same_run(tmp_path, alone)


def test_state_of_other_shapes_is_restored_for_sharded_weights(words, tmp_path):
    full = ["--full", "--set", "model.freeze_vision=true"]
    assert run_here(*words(tmp_path / "alone", *full)) == 0
    kill_and_resume(words, tmp_path / "sharded", "fsdp2", "fsdp2", *full)
    assert_same_run(tmp_path / "sharded", tmp_path / "alone", weights="model/model.safetensors")


def test_zero3_resumes_two_groups(words, tmp_path, monkeypatch):
    monkeypatch.setenv("ELEMENTWISE", "1")
    assert run_here(*words(tmp_path / "alone")) == 0
    kill_and_resume(words, tmp_path / "zero", "deepspeed", "deepspeed")
    assert_same_run(tmp_path / "zero", tmp_path / "alone")


class TwoRates(FinetuneModule):
    scheduled = None

    def configure_optimizers(self):
        weights = self.trainable()
        optimizer = two_groups([{"params": weights.values(), "param_names": weights}], torch.optim.RAdam)
        if self.scheduled is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": ExponentialLR(optimizer, 0.5), **self.scheduled}}


@pytest.mark.parametrize(
    ("scheduled", "factors", "our_strategy"),
    [
        (None, [1, 0.75, 0.5, 0.25], False),
        ({"interval": "step"}, [1, 0.5, 0.25, 0.125], False),
        ({"interval": "step"}, [1, 0.5, 0.25, 0.125], True),
        ({"interval": "epoch"}, [1, 1, 0.5, 0.5], True),
    ],
)
def test_a_subclass_keeps_its_rates_and_scheduler_through_a_resume(
    tiny_model, dataset, tmp_path, scheduled, factors, our_strategy
):
    settings = make_settings(tiny_model, dataset, data__gbs=8, schedule__warmup_steps=0, fast__plain=True)

    def fit(checkpoint=None):
        rates, module = [], TwoRates(settings)
        module.scheduled = scheduled
        watch = LambdaCallback(
            on_before_optimizer_step=lambda _, __, optimizer: rates.append([g["lr"] for g in optimizer.param_groups])
        )
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
        strategy = make_strategy(settings) if our_strategy else "auto"
        trainer = quiet_trainer(max_steps=4, strategy=strategy, callbacks=[watch, saver], enable_checkpointing=True)
        trainer.fit(module, FinetuneDataModule(settings), ckpt_path=checkpoint)
        return module, np.array(rates)

    whole, rates = fit()
    assert rates == pytest.approx(np.outer(factors, [0.1, 0.4]))
    checkpoint = tmp_path / "step=1.ckpt"
    if our_strategy:
        assert AdapterCheckpointIO().load_checkpoint(checkpoint)["state_dict"].keys() == whole.trainable().keys()
    resumed, later_rates = fit(checkpoint)
    assert later_rates == pytest.approx(rates[1:])
    torch.testing.assert_close(resumed.trainable(), whole.trainable())
    whole.save(tmp_path / "adapter")
    assert "learning rates set by custom code" in (tmp_path / "adapter/README.md").read_text()


def optimizer_from(factory, **values):
    weights = {name: nn.Parameter(torch.ones(2, 2)) for name in ("lora_A", "lora_B")}
    return make_optimizer(weights, make_settings("model", "rows", optimizer__factory=factory, **values))


@pytest.mark.parametrize(
    ("factory", "given", "expected"),
    [
        (partial(torch.optim.RAdam, lr=1e-5), 0.5, 1e-5),
        (partial(torch.optim.RAdam, eps=1e-3), 0.5, 0.5),
        (torch.optim.RAdam, None, 1e-3),
        (lambda groups, lr=0.25: torch.optim.SGD(groups, lr), 0.5, 0.25),
        (lambda groups, lr: torch.optim.SGD(groups, lr), None, 2e-4),
    ],
)
def test_lr_reaches_only_a_factory_without_a_rate_of_its_own(factory, given, expected):
    assert optimizer_from(factory, optimizer__lr=given).param_groups[0]["lr"] == expected


@pytest.mark.parametrize(
    ("factory", "strategy", "message"),
    [
        (lambda groups: 1 / 0, "auto", r"test_own_code\.py:\d+: ZeroDivisionError"),
        (lambda groups: groups, "auto", "returned a list"),
        (lambda groups: torch.optim.SGD(groups[0]["params"][:1]), "auto", "leaves out 1 .* such as lora_B"),
        (torch.optim.LBFGS, "auto", "LBFGS"),
        (torch.optim.Adafactor, "deepspeed", "Adafactor cannot be used with --strategy deepspeed"),
        (partial(OddSGD, lr=1), "deepspeed", "OddSGD cannot be used with --strategy deepspeed"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(factory, strategy, message):
    with pytest.raises(UserError, match=message):
        optimizer_from(factory, trainer__strategy=strategy)


def test_a_schedule_that_a_resume_could_not_repeat_is_refused():
    settings = make_settings("model", "rows", schedule__factory=lambda optimizer, _: ReduceLROnPlateau(optimizer))
    with pytest.raises(UserError, match="gave a ReduceLROnPlateau"):
        make_scheduler(optimizer_from(torch.optim.SGD), settings, 4)


@pytest.mark.parametrize(
    ("factory", "message"),
    [(lambda settings: MeanMargin(settings), "must be known before it is built"), (lambda _: halving, "subclass of")],
)
def test_an_objective_that_would_not_get_its_needs_is_refused(factory, message):
    with pytest.raises(UserError, match=message):
        objective_of(make_settings("model", "rows", objective__factory=factory))


def test_a_checkpoint_keeps_the_types_of_an_optimizers_state(tmp_path):
    state = {"a": (1, [2.5, None]), "b": {3: {"x"}, (4, 5): torch.int8}, "c": deque([np.float32(1)], 3), "d": np.eye(2)}
    AdapterCheckpointIO().save_checkpoint({"optimizer_states": [state]}, tmp_path / "good")
    assert repr(AdapterCheckpointIO().load_checkpoint(tmp_path / "good")["optimizer_states"]) == repr([state])
    with pytest.raises(UserError, match="cannot store the object at optimizer_states/weight"):
        AdapterCheckpointIO().save_checkpoint({"optimizer_states": [{"weight": object()}]}, tmp_path / "bad")


class AvoidsItsOwnAnswers(Objective):
    needs = ObjectiveNeeds("prompt")

    def prepare(self, step, context):
        generated = context.generate(step)
        answers = [(key, answer.token_ids, -0.5) for key in generated for answer in generated[key] if answer.token_ids]
        tokens = sum(context.gather(sum(len(token_ids) for _, token_ids, _ in answers)))
        return replace(step, micro_batches=context.micro_batches(step, answers), supervised_tokens=tokens)

    def loss(self, log_probs, batch):
        return -(batch.extras["advantages"] * (log_probs - log_probs.detach()).exp()).sum()


def test_an_objective_can_train_on_answers_that_it_generates(tiny_model, tmp_path):
    values = {"objective__generations": 2, "objective__max_new_tokens": 3, "data__gbs": 2, "fast__plain": True}
    settings = make_settings(
        tiny_model, rewards.prompt_file(tmp_path), objective__factory=AvoidsItsOwnAnswers, **values
    )
    module = FinetuneModule(settings)
    quiet_trainer(max_steps=1).fit(module, FinetuneDataModule(settings))
    assert module.latest_metrics["loss"] == pytest.approx(0.5)
    assert module.latest_metrics["grad_norm"] > 0
    assert module.latest_metrics["lr"] == 2e-5


def test_an_error_in_the_loss_names_its_line(tiny_model, dataset, tmp_path, capsys):
    file = tmp_path / "mine.py"
    file.write_text("import vlm_finetune\nclass Mine(vlm_finetune.Objective):\n  def loss(self, *_):\n    1 / 0\n")
    flags = ["--plain", "--set", f"objective.factory={file}:Mine"]
    assert run_here(*train_flags(tiny_model, dataset, tmp_path / "run", *flags)) == 2
    assert "mine.py:4: ZeroDivisionError" in " ".join(capsys.readouterr().err.split())
