"""FSDP2 gathers a layer once where it has room, and the run stays the same."""

import json

import pytest
import torch

from tests.support.data import write_jsonl
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, column, run_here, train_flags
from vlm_finetune.models import gathering

RECIPE = """
import json
from pathlib import Path

import fiddle as fdl
from lightning import Callback
from torch.profiler import profile

from vlm_finetune import default_recipe


class Gathers(Callback):
    def __init__(self):
        self.counts = []

    def begin(self, *_):
        self.profiler = profile().__enter__()

    def end(self, trainer, *_):
        self.profiler.__exit__(None, None, None)
        names = [event.name for event in self.profiler.events()]
        self.counts.append(sum(name == "fsdp::all_gather_copy_in" for name in names))
        Path(f"gathers-{trainer.global_rank}.json").write_text(json.dumps(self.counts))

    on_train_batch_start, on_train_batch_end, on_validation_start, on_validation_end = begin, end, begin, end


def recipe():
    config = default_recipe()
    config.trainer.callbacks = [fdl.Config(Gathers)]
    return config
"""


@pytest.mark.parametrize("method", [[], ["--full"]])
def test_layers_are_gathered_once_for_all_tokens_and_frozen_ones_for_all_steps(model_of, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "counting.py").write_text(RECIPE)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "x" * n, "answer": "red " * 4} for n in range(1, 5)])
    weights = "model/model.safetensors" if method else "adapter/adapter_model.safetensors"

    def flags(name):
        validation = ["--eval-dataset", rows, "--val-scores", "--set", "evaluation.max_new_tokens=12"]
        more = ["--epochs", 2, "--image-column", "", "--set", "optimizer.name=sgd", *method]
        return train_flags(model_of("llama"), rows, tmp_path / name, *validation, *more)

    def gathers(keeps):
        more = ["--recipe", "counting.py", "--strategy", "fsdp2", "--set", f"fast.keep_gathered={keeps}"]
        train_on_ranks(2, *flags(keeps), *more)
        assert_same_run(tmp_path / keeps, tmp_path / "one", weights=weights)
        assert column(tmp_path / keeps, "val_cer") == pytest.approx(column(tmp_path / "one", "val_cer"))
        step, validation = json.loads((tmp_path / "gathers-0.json").read_text())[-2:]
        return step, validation

    assert run_here(*flags("one")) == 0
    never, by_default, always = map(gathers, ["false", "none", "true"])
    assert by_default[1] < never[1] / 3
    assert by_default[0] == never[0] > 2  # a CPU's passes are not measured
    assert always[0] == never[0] if method else always[0] <= 1


def test_only_the_layers_that_fit_stay_gathered(monkeypatch):
    class Layer(torch.nn.Linear):
        frees = True

        def set_reshard_after_forward(self, frees, recurse):
            self.frees = frees

        def set_reshard_after_backward(self, frees, recurse):
            assert frees == self.frees

        def reshard(self):
            assert self.frees

    monkeypatch.setattr(gathering, "FSDPModule", Layer)
    monkeypatch.setattr(gathering, "DTensor", torch.Tensor)
    monkeypatch.setattr(gathering, "free_bytes", lambda _: 2000)
    root = Layer(1, 1)
    root.layers = torch.nn.ModuleList(Layer(10, 10, bias=False) for _ in range(6)).requires_grad_(False)
    layers = gathering.GatheredLayers(root, 2, None)

    def kept():
        return [not layer.frees for layer in root.layers]

    layers.keep_for_training(700)
    assert kept() == [True] + [False] * 5
    with layers.while_generating(torch.device("cuda")):
        assert kept() == [True] * 3 + [False] * 3
    assert kept() == [True] + [False] * 5
