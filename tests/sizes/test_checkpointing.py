"""A run checkpoints as few layers as it must, by the memory that real passes take, and learns the same."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.data import write_jsonl
from tests.support.families import save_tiny_causal
from tests.support.runs import assert_same_run, run_here, train_flags
from vlm_finetune.models.devices import USABLE_SHARE
from vlm_finetune.training import memory_probe
from vlm_finetune.training.memory_probe import Usage

LAYERS = 12


class Meter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside the block and are still alive, as a GPU's allocator does."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        output = function(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(output) if torch.is_tensor(leaf)):
            if storage.data_ptr() not in given:
                self.alive[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return output


@pytest.fixture
def train(tmp_path, monkeypatch):
    model = save_tiny_causal(tmp_path / "model", "llama", num_hidden_layers=LAYERS)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "x" * n, "answer": "red"} for n in (200, 150, 20, 90)])

    def run(name, room, *more):
        """The number of checkpointed layers, and the peak of each trial."""
        peaks = []

        def gauge(network, try_pass):
            kept, meter = [], Meter()
            with meter, network.register_forward_hook(lambda *_: kept.append(sum(meter.alive.values()))):
                try_pass()
            peaks.append(meter.peak)
            return memory_probe.Usage(meter.peak / room, kept[0] / room, room)

        monkeypatch.setitem(memory_probe.GAUGES, "cpu", gauge)
        flags = ["--max-steps", 2, "--mbs", 1, "--set", "lora.dropout=0.1", "--image-column", "", *more]
        assert run_here(*train_flags(model, rows, tmp_path / name, *flags)) == 0
        return json.loads((tmp_path / name / "summary.json").read_text())["checkpointed_layers"], peaks

    return run


def test_no_trial_overflows_and_one_layer_fewer_would(train, tmp_path, capsys):
    count, (most,) = train("none", 1, "--no-gradient-checkpointing")
    assert count == 0
    count, (least,) = train("all", 10**12, "--gradient-checkpointing")
    assert count == LAYERS and least < most / 3
    for share in (0.4, 0.8):
        room = share * most / USABLE_SHARE
        count, peaks = train(f"{share}", room)
        assert 0 < count < LAYERS and USABLE_SHARE * room - most / LAYERS < max(peaks) <= USABLE_SHARE * room
        assert f"{count} of {LAYERS} layers are checkpointed, so that" in capsys.readouterr().out
        assert_same_run(tmp_path / f"{share}", tmp_path / "none")
    assert train("tight", least)[0] == LAYERS
    assert train("roomy", 2 * most)[0] == 0


class Light(torch.nn.Module):
    keeps, gradient_checkpointing = 0.01, True


class Heavy(Light):
    keeps = 0.1


@pytest.mark.parametrize(("least", "most_checkpointed"), [(0.12, 17), (0.3, 26), (0.845, 40)])
def test_layers_of_a_heavier_kind_never_overflow_a_trial(least, most_checkpointed):
    stack, peaks = [Heavy() if number % 5 == 3 else Light() for number in range(40)], []

    def measure():
        kept = sum(layer.keeps for layer in stack if not layer.gradient_checkpointing)
        peaks.append(least + kept)
        return Usage(least + kept, kept, 1)

    usage = memory_probe._checkpoint_fewest(stack, measure(), measure)  # noqa: SLF001
    assert max(peaks) < 0.86 and usage == measure() and usage.peak <= USABLE_SHARE
    assert sum(layer.gradient_checkpointing for layer in stack) <= most_checkpointed


def test_a_tower_that_the_longest_row_does_not_use_stays_checkpointed(model_of, folder, monkeypatch):
    monkeypatch.setitem(memory_probe.GAUGES, "cpu", lambda _, run: run() or Usage(0.01, 0.0, 1))
    for length, count in ((400, 2), (1, 0)):
        rows = [{"image": "0.png", "question": "x", "answer": "red"}, {"question": "x" * length, "answer": "red"}]
        rows, run = write_jsonl(folder / "rows.jsonl", rows), folder / f"run-{length}"
        assert run_here(*train_flags(model_of("qwen2_5_vl"), rows, run, "--train-vision", "--max-steps", 1)) == 0
        assert json.loads((run / "summary.json").read_text())["checkpointed_layers"] == count
