"""The benchmarks run, and compare like with like. No time is asserted."""

import argparse

import pytest
import torch
from transformers import AutoModelForImageTextToText

from benchmarks import commands, counts, gpu, random_qwen, shortcuts, trl_side, versus_trl
from benchmarks.job import Job, Options, add_options, jobs
from benchmarks.measuring import Measured, Record
from tests.support import rewards
from tests.support.data import read_jsonl
from tests.support.runs import column, run_here
from vlm_finetune.commands.doctor.random_qwen import make_tokenizer, model_config, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    model, rows = (
        random_qwen.save_published("Qwen2-VL-2B", folder / "model", "cpu", small=True),
        write_rows(folder / "data", 2),
    )
    return Job(Options(str(model), str(rows), "train", None, 256, 6, 1, "fp32", "cpu"), folder / "job")


def test_both_sides_train_the_same_job(job):
    """It is one step over all rows, so the losses differ only by the newline that TRL trains after each answer."""
    lines = versus_trl.table(job, [], [0], record=Record(job.folder / "runs.json"))
    trl, ours = (dict(zip(versus_trl.COLUMNS, line, strict=True)) for line in lines)
    assert f"That is {ours['Training speed-up']} on cpu." in gpu.against_target(job.folder / "runs.json", small=True)
    assert float(ours["Loss"]) == pytest.approx(float(trl["Loss"]), rel=0.02)
    assert float(ours["Memory share"][:-1]) == pytest.approx(
        100 * float(ours["Peak GB"]) / float(trl["Peak GB"]), abs=2
    )


def test_a_command_is_timed_beside_its_peer(job):
    (line,) = commands.Bench(job, 2, 2, 2, times_functions=False).time_left()
    assert dict(zip(commands.COLUMNS, line, strict=True))["Rows"] == "2"
    for line in commands.Bench(job, 1, 2, 2, times_functions=False).check():
        cells = dict(zip(commands.COLUMNS, line, strict=True))
        assert float(cells["Speed-up"][:-1]) == pytest.approx(
            float(cells["Its seconds"]) / float(cells["Seconds"]), 0.1
        )


def test_sides_take_turns_and_each_ratio_is_of_neighbours(job, monkeypatch):
    order, seconds = [], {"ours": iter([10, 20, 10]), "trl": iter([50, 30, 40, 60])}

    def run(side, *setting):
        order.append((side, *setting))
        return Measured(*[next(seconds[side])] * 3, 1.0, 1.0, 1, 1.0)

    monkeypatch.setattr(versus_trl, "run_ours", lambda *_: run("ours"))
    monkeypatch.setattr(versus_trl, "run_trl", lambda _, workers, liger: run("trl", workers))
    *_, last = versus_trl.table(job, [], [0, 2], repeats=3)
    assert order == [("ours",), ("trl", 0), ("trl", 2), ("trl", 2), ("ours",), ("ours",), ("trl", 2)]
    assert dict(zip(versus_trl.COLUMNS, last, strict=True))["Process speed-up"] == "3.00x (2.00x to 6.00x)"


@pytest.mark.parametrize(("is_fast", "dtypes"), [(True, [torch.bfloat16, torch.float32]), (False, [torch.float32])])
def test_it_runs_in_the_precision_of_auto_and_in_fp32(job, monkeypatch, is_fast, dtypes):
    monkeypatch.setattr("vlm_finetune.models.precision.bf16_is_fast", lambda _: is_fast)
    add_options(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(["--model", job.options.model, "--dataset", job.options.dataset, "--accelerator=cpu"])
    assert [each.dtype for each in jobs(arguments)] == dtypes


@pytest.mark.parametrize("new_images", [False, True])
def test_each_shortcut_is_left_out_of_equal_steps_in_turn(tiny_model, dataset, tmp_path, new_images):
    job = Job(Options(str(tiny_model), str(dataset), "train", None, 64, 2, 1, "fp32", "cpu"), tmp_path / "job")
    steps = []

    class Watching(shortcuts.Alternation):
        def on_train_batch_end(self, trainer, module, *others):
            figures = module.latest_metrics
            steps.append((tuple(module.network.path.taken), figures["computed_tokens"], figures["images_encoded"] > 0))
            super().on_train_batch_end(trainer, module, *others)

    alternation = Watching(2, ["fused_lora"], ["product_attention"])
    lines = list(shortcuts.table(shortcuts.step_settings(job, new_images), alternation))
    assert [line[0] for line in lines] == ["nothing", "fused_lora"]
    paths = [("fused_layers",), ("fused_lora", "fused_layers")]
    assert sorted(steps[2:]) == sorted([(path, steps[0][1], new_images) for path in paths] * 2)


def test_weak_case_has_the_same_tokens_and_one_row_an_image(job):
    weak = job.with_one_row_an_image(job.folder / "weak", train_vision=True)
    for row, first in zip(weak.rows, job.rows[::3], strict=True):
        tokens = weak.encoder.encode(row).input_ids.tolist()
        assert tokens == job.encoder.encode(first).input_ids.tolist()
        assert tokens.count(job.encoder.spec.image_token_id) == 256
    assert any("visual" in name for name in weak.for_trl["targets"])
    assert len(read_jsonl(job.folder / "one_row_an_image.jsonl")) == 2


@pytest.mark.parametrize(("name", "billions"), [("Qwen2-VL-2B", 2.21), ("Qwen2.5-VL-3B", 3.75), ("Qwen3-VL-2B", 2.13)])
def test_full_models_have_the_published_sizes(name, billions):
    sizes = random_qwen.MODELS[name]
    config = model_config(make_tokenizer(), {"text": sizes.text, "tower": sizes.tower}, sizes.model_type)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.005)


def test_the_counts_show_what_the_fast_path_saves(tmp_path):
    random_qwen.save_published("Qwen2.5-VL-7B", tmp_path / "model", "cpu", small=True)
    random_qwen.write_receipts(tmp_path / "data", 2)
    stock, fast = (counts.count(tmp_path, "cpu", "fp32", 256, is_plain)["A step"].totals for is_plain in (True, False))
    assert fast["Attention calls"] <= 4 + 1 + 2 * 2 < stock["Attention calls"] / 2
    assert 0 < fast["Operations"] < stock["Operations"]


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_trl_trains_our_pairs_and_prompts(tiny_model, tmp_path, objective):
    """Its side alone, in this process. Ours is `train` with the same flags."""
    rows = (rewards.pair_file if objective == "dpo" else rewards.prompt_file)(tmp_path)
    options = Options(str(tiny_model), str(rows), "train[:4]", None, 64, 2, 1, "fp32", "cpu", objective=objective)
    asked = Job(options, tmp_path / "job").for_trl | {"workers": 0, "liger": False}
    trainer = trl_side.make_trainer(asked, tmp_path / "trl")
    trainer.train()
    assert run_here(*options.flags(), "--output-dir", tmp_path / "ours") == 0
    assert column(tmp_path / "ours", "step") == [1, trainer.state.global_step] == [1, 2]
