"""The largest pass is tried first, and the token budget fits the memory that it is measured to take."""

import random

import pytest
import torch

from tests.support.data import draw, write_jsonl
from tests.support.runs import assert_same_run, make_settings, run_here, train_flags
from tests.support.steps import quiet_trainer
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.engine.network import Network
from vlm_finetune.training import memory_probe

FIXED_BYTES, TOKEN_BYTES = 3000, 100


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("lengths"), random.Random(0)
    images = [draw(folder / f"{seed}.png", seed).name for seed in range(12)]
    lengths = [(rng.choice([None, *images]), rng.randint(1, 30)) for _ in range(48)]
    return write_jsonl(folder / "rows.jsonl", [{"image": i, "question": "x" * n, "answer": "red"} for i, n in lengths])


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each pass after the start-up comparison."""
    sizes, forward = [], Network.forward

    def noted(network, batch, *more):
        if batch.rows[0].location != "probe":
            sizes.append(batch.inputs["input_ids"].numel())
        return forward(network, batch, *more)

    monkeypatch.setattr(Network, "forward", noted)
    return sizes


def limit_memory(monkeypatch, passes, room):
    def gauge(module, run):
        run()
        return memory_probe.Usage((FIXED_BYTES + TOKEN_BYTES * passes[-1]) / room, 0.0, room)

    monkeypatch.setitem(memory_probe.GAUGES, "cpu", gauge)


@pytest.mark.parametrize("room", [20_000, 40_000, 10**9])
def test_budget_fits_and_is_not_timid(tiny_model, rows, passes, monkeypatch, room):
    limit_memory(monkeypatch, passes, room)
    settings = make_settings(tiny_model, rows, data__gbs=16)
    quiet_trainer(max_epochs=1).fit(FinetuneModule(settings), data := FinetuneDataModule(settings))
    assert FIXED_BYTES + TOKEN_BYTES * max(passes) <= room
    assert data.plan.pass_tokens >= min(0.6 * (room - FIXED_BYTES) / TOKEN_BYTES, 1024)


@pytest.mark.parametrize("values", [{"data__gbs": 4}, {"data__gbs": 4, "fast__plain": True}, {"data__mbs": 1}])
def test_first_pass_is_the_largest(tiny_model, rows, passes, values):
    settings = make_settings(tiny_model, rows, data__rehearse=True, **values)
    quiet_trainer(max_epochs=2).fit(FinetuneModule(settings), FinetuneDataModule(settings))
    assert passes[0] >= 0.97 * max(passes[1:]) > passes[1] * 0.97  # rows' costs are estimates, to a few tokens


def test_run_is_the_same(tiny_model, rows, passes, monkeypatch, tmp_path, capsys):
    more = ["--gbs", 12, "--max-steps", 3]
    assert run_here(*train_flags(tiny_model, rows, tmp_path / "without", *more)) == 0
    limit_memory(monkeypatch, passes, 20_000)
    assert run_here(*train_flags(tiny_model, rows, tmp_path / "with", *more)) == 0
    assert_same_run(tmp_path / "with", tmp_path / "without")
    assert capsys.readouterr().out.count("the largest has been tried") == 1


def test_out_of_memory_comes_before_step_one(tiny_model, rows, monkeypatch, tmp_path, capsys):
    forward = Network.forward

    def greedy(network, batch, *more):
        torch.empty(2**60 * any(row.text.count("x") == 30 for row in batch.rows), dtype=torch.uint8)
        return forward(network, batch, *more)

    monkeypatch.setattr(Network, "forward", greedy)
    text_rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "x" * n, "answer": "red"} for n in range(1, 31)])
    assert (
        run_here(
            *train_flags(
                tiny_model, text_rows, tmp_path / "run", "--mbs", 1, "--set", "data.rehearse=true", "--image-column", ""
            )
        )
        == 1
    )
    assert "Out of memory" in capsys.readouterr().err
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
