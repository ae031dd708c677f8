"""One curve and one adapter under DPO and GRPO, on any devices and through a resume."""

import math
import signal
from functools import cache

import pytest

from tests.support import rewards
from tests.support.faults import RECIPE, fault
from tests.support.ranks import run_ranks, train_on_ranks
from tests.support.runs import assert_same_run, column, run_here, train_flags
from vlm_finetune.training.objectives.base import StepContext
from vlm_finetune.training.objectives.dpo import Dpo

pytestmark = pytest.mark.slow

CASES = {
    "dpo": ["dpo"],
    "grpo": ["grpo"],
    "grpo with KL": ["grpo", "--beta", 0.5],
    "full dpo": ["dpo", "--full", "--lr", 1e-4, "--set", "model.freeze_vision=true"],
    "vision dpo": ["dpo", "--train-vision-layers", 1],
    "vision grpo with KL": ["grpo", "--beta", 0.5, "--train-vision-layers", 0],
    "4-bit dpo": ["dpo", "--use-4bit"],
    "4-bit grpo": ["grpo", "--use-4bit"],
}
OWN_METRICS = ("reward", "reward_margin", "reward_accuracy", "val_reward", "val_reward_margin", "kl", "equal_groups")


@pytest.fixture(scope="module")
def words(flags):
    # Answers' gradients cancel, and with its usual epsilon Adam takes a full step on what rounding leaves of one.
    return lambda case, run, *more: flags(CASES[case][0], run, *CASES[case][1:], "--set", "optimizer.eps=1e-3", *more)


@pytest.fixture(scope="module")
def assert_as_on_one_device(words, tmp_path_factory):
    @cache
    def alone(case):
        run = tmp_path_factory.mktemp("alone")
        assert run_here(*words(case, run)) == 0
        return run

    def check(case, run):
        weights = "model/model.safetensors" if "full" in case else "adapter/adapter_model.safetensors"
        # GRPO's loss is a mean of terms near 1 that cancel, to exactly 0 where all answers are equally long.
        assert_same_run(run, alone(case), weights=weights, zero=1e-6 if "grpo" in case else 1e-12)
        assert min(column(run, "grad_norm")) > 0
        for name in OWN_METRICS:
            assert column(run, name) == pytest.approx(column(alone(case), name), rel=1e-4, abs=1e-6)

    return check


@pytest.mark.parametrize("case", ["dpo", "grpo with KL", "vision dpo", "vision grpo with KL"])
def test_plain(words, assert_as_on_one_device, tmp_path, case):
    assert run_here(*words(case, tmp_path, "--plain", "--mbs", 2, "--set", "data.rehearse=true")) == 0
    assert_as_on_one_device(case, tmp_path)


@pytest.mark.parametrize(
    ("case", "count", "strategy"),
    [
        ("grpo", 2, "ddp"),
        ("grpo with KL", 2, "fsdp2"),
        ("4-bit grpo", 2, "fsdp2"),
        ("4-bit dpo", 2, "ddp"),
        ("full dpo", 2, "fsdp2"),
        ("grpo with KL", 2, "deepspeed"),
    ],
)
def test_several_devices(words, assert_as_on_one_device, tmp_path, case, count, strategy):
    train_on_ranks(count, *words(case, tmp_path, "--strategy", strategy, "--mbs", 2))
    assert_as_on_one_device(case, tmp_path)


@pytest.mark.parametrize("case", ["dpo", "grpo with KL"])
def test_killed_in_the_first_epoch_and_resumed_on_other_devices(words, assert_as_on_one_device, tmp_path, case):
    killed = run_ranks(1, *words(case, tmp_path, *RECIPE, "--save-every", 1), **fault("kill", step=2))
    assert killed.statuses == [-signal.SIGKILL]
    assert "after step 1" in train_on_ranks(2, *words(case, tmp_path, "--resume", "--strategy", "fsdp2"))
    assert_as_on_one_device(case, tmp_path)


def test_each_pair_meets_the_reference_once(flags, tmp_path, monkeypatch):
    met, reference = [], StepContext.reference

    def counted(context, batches):
        met.extend(number for batch in batches for number in batch.row_numbers if context.step)
        return reference(context, batches)

    monkeypatch.setattr(StepContext, "reference", counted)
    assert run_here(*flags("dpo", tmp_path, "--max-steps", 1)) == 0
    assert run_here(*flags("dpo", tmp_path, "--resume")) == 0
    assert sorted(met) == list(range(7))


@pytest.mark.parametrize("checkpoint_names_precision", [True, False])
def test_a_change_of_precision_is_no_gain(flags, tmp_path, monkeypatch, checkpoint_names_precision):
    """At a learning rate of 0 the model stays its own reference. Version 0.1.0 did not save the precision."""
    state_dict = Dpo.state_dict

    def without_precision(objective):
        state = state_dict(objective)
        del state["reference_log_probs"]["precision"]
        return state

    if not checkpoint_names_precision:
        monkeypatch.setattr(Dpo, "state_dict", without_precision)
    assert run_here(*flags("dpo", tmp_path, "--lr", 0, "--precision", "bf16", "--max-steps", 2)) == 0
    assert run_here(*flags("dpo", tmp_path, "--lr", 0, "--resume")) == 0
    assert column(tmp_path, "reward_chosen")[2:] == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("start", ["init-from", "pissa"])
def test_the_reference_is_the_starting_model(flags, tiny_model, dataset, tmp_path, start):
    more = ["--set", "lora.init_lora_weights=pissa"]
    if start == "init-from":
        assert run_here(*train_flags(tiny_model, dataset, tmp_path / "first", "--max-steps", 3)) == 0
        more = ["--init-from", tmp_path / "first"]
    assert run_here(*flags("dpo", tmp_path / "run", *more)) == 0
    first, *_, last = column(tmp_path / "run", "loss")
    assert first == pytest.approx(math.log(2), abs=1e-5)
    assert last < first - 0.05


def test_a_reward_that_fails_on_one_rank_stops_all_and_names_the_row(flags, prompts, tmp_path):
    outcome = run_ranks(2, *flags("grpo", tmp_path, "--reward", rewards.named(rewards.fails_on_text)))
    assert outcome.statuses == [2, 0]
    assert "prompts.jsonl:7: the reward fails_on_text failed." in outcome.output
    assert "ZeroDivisionError" in outcome.output
    assert "Traceback" not in outcome.output
