"""The result is the model that the user asked for."""

import json
import shutil
import string

import fiddle as fdl
import pytest
import torch
from lightning import Callback
from safetensors.torch import load_file, save_file

import vlm_finetune as vf
from tests.support.data import read_jsonl, write_jsonl
from tests.support.ranks import train_on_ranks
from tests.support.runs import column, run_here
from vlm_finetune.runs.saved_run import SavedRun


@pytest.fixture(scope="module")
def overfitting(flags, tmp_path_factory):
    """Return the flags of a run whose validation loss is lowest before its last step."""
    folder, row = tmp_path_factory.mktemp("contradiction"), {"question": "Say no."}
    trained = write_jsonl(folder / "trained.jsonl", [row | {"answer": "no no no no no no"}] * 4)
    unseen = write_jsonl(folder / "unseen.jsonl", [row | {"answer": string.ascii_letters + string.digits}])
    more = ["--dataset", trained, "--eval-dataset", unseen, "--set", "trainer.val_check_interval=1"]
    more += ["--max-steps", 3, "--lr", 0.03, "--image-column", ""]
    return lambda run, *own: flags(run, *more, *own)


def best_step(run):
    losses = column(run, "val_loss")
    step = losses.index(min(losses)) + 1
    assert step < len(losses), "the test needs a run that gets worse"
    return step


def loss_of(run, tmp_path, **flags):
    """Return the validation loss of the weights that a later command loads."""
    output = tmp_path / "scores.json"
    return vf.evaluate(run, output=output, max_new_tokens=1, **flags).scores["loss"]["tuned"]


@pytest.mark.parametrize(
    "more", [["--monitor", "loss"], ["--patience", 9, "--disable-ckpt"], ["--patience", 9, "--full"]], ids=str
)
def test_the_result_holds_the_best_weights(overfitting, tmp_path, more):
    run = tmp_path / "run"
    assert run_here(*overfitting(run, *more)) == 0
    losses, step = column(run, "val_loss"), best_step(run)
    assert json.loads((run / "summary.json").read_text())["result_step"] == step
    assert loss_of(run, tmp_path) == loss_of(run, tmp_path, checkpoint="best") == pytest.approx(min(losses), rel=1e-4)
    if "--disable-ckpt" in more:
        with pytest.raises(vf.UserError, match="no checkpoint of step 3"):
            SavedRun.open(run, {"checkpoint": "last"})
    else:
        assert loss_of(run, tmp_path, checkpoint="last") == pytest.approx(losses[-1], rel=1e-4)


@pytest.mark.parametrize("more", [["fsdp2", "--full"], ["fsdp2", "--full", "--disable-ckpt"], ["deepspeed"]], ids=str)
def test_sharded_runs_save_the_best_weights(overfitting, tmp_path, more):
    run = tmp_path / "run"
    train_on_ranks(2, *overfitting(run, "--patience", 9, "--strategy", *more))
    assert loss_of(run, tmp_path) == pytest.approx(column(run, "val_loss")[best_step(run) - 1], rel=1e-4)


def test_without_monitor_or_patience_the_result_holds_the_last_weights(overfitting, tmp_path, capsys):
    run = tmp_path / "run"
    assert run_here(*overfitting(run)) == 0
    assert "For the best ones, add --checkpoint best" in capsys.readouterr().out
    assert loss_of(run, tmp_path) == pytest.approx(column(run, "val_loss")[-1], rel=1e-4)

    shutil.rmtree(run / f"checkpoints/step-{best_step(run):08}")
    assert run_here(*overfitting(run, "--resume", "--patience", 9)) == 1
    assert "The best weights are lost" in capsys.readouterr().err


def test_of_equal_scores_the_lower_loss_wins(flags, dataset, tmp_path):
    more = ["--monitor", "exact_match", "--set", "trainer.val_check_interval=1", "--set", "evaluation.max_new_tokens=1"]
    assert run_here(*flags(tmp_path, "--eval-dataset", dataset, *more)) == 0
    assert column(tmp_path, "val_exact_match") == [0, 0]
    assert column(tmp_path, "val_loss")[1] < column(tmp_path, "val_loss")[0]
    assert json.loads((tmp_path / "summary.json").read_text())["result_step"] == 2


def test_other_base_weights_are_refused(tiny_model, dataset, finished, tmp_path, capsys):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    weights = {
        name: value + 0.01 * torch.ones_like(value) for name, value in load_file(other / "model.safetensors").items()
    }
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    asking = ["predict", finished, "--prompt", "Say hi.", "--max-new-tokens", 1]
    commands = [
        ["export", finished, "--output", tmp_path / "merged"],
        ["evaluate", finished, "--dataset", dataset, "--output", tmp_path / "scores.json"],
        [*asking, "--checkpoint", 2],
        asking,
    ]
    assert [run_here(*command, "--model", other) for command in commands] == [2] * 4
    assert capsys.readouterr().err.count("not those that the run started from") == 4
    assert not (tmp_path / "merged").exists()
    assert run_here(*asking, "--model", other, "--allow-other-base") == 0


class DeleteAfterStep(Callback):
    def __init__(self, folder, step):
        self.folder, self.step = folder, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            for image in self.folder.glob("*.png"):
                image.unlink()


def test_an_image_that_goes_in_mid_run_loses_no_step(tiny_model, dataset, tmp_path):
    data, run = shutil.copytree(dataset.parent, tmp_path / "data"), tmp_path / "run"
    rows = write_jsonl(data / "images.jsonl", [row for row in read_jsonl(dataset) if row.get("image")])
    deleting = {"trainer.callbacks": [fdl.Config(DeleteAfterStep, data, 2)]}
    with pytest.raises((vf.UserError, vf.RunError), match=r"\.png"):
        vf.train(
            rows, model=tiny_model, accelerator="cpu", precision="fp32", plain=True, gbs=1, output_dir=run, set=deleting
        )
    last = column(run, "step")[-1]
    assert last >= 2
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{last:08}"]
