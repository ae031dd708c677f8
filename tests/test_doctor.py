"""`doctor` finds what a run would find."""

import json
import tomllib
import weakref
from contextlib import nullcontext

import pytest
import torch
from packaging.requirements import Requirement

from tests.support.families import BUILDERS
from tests.support.runs import ROOT, run_here, run_process
from vlm_finetune.commands.doctor import modes, trial_model
from vlm_finetune.engine.fast_path import PARTS
from vlm_finetune.models.families.qwen import Qwen2VL

pytestmark = pytest.mark.slow


@pytest.fixture
def examined(tmp_path, monkeypatch):
    """Without the two processes, which take most of the time."""
    monkeypatch.setattr(modes, "two_processes", lambda *_: nullcontext(lambda: modes.Finding("off", "not tried")))
    monkeypatch.setattr(trial_model, "TIMED_SECONDS", 0.01)

    def run(*flags):
        status = run_here("doctor", "--accelerator=cpu", "--precision=fp32", "--output", tmp_path / "d.json", *flags)
        return status, json.loads((tmp_path / "d.json").read_text())

    return run


def test_as_typed_and_offline(tmp_path):
    process = run_process("doctor", "--accelerator=cpu", "--precision=fp32", "--output", tmp_path / "d.json")
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads((tmp_path / "d.json").read_text())
    assert (report["fast_path"], report["right"], report["unmet"]) == (list(PARTS), True, [])
    assert report["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert [each["verdict"] for each in report["modes"].values()] == ["works", "off", "works"]
    assert all(name in report["modes"]["two_processes"]["detail"] for name in ("with DDP", "with FSDP2"))
    for name in (*PARTS, *report["shortcuts"]):
        assert 0 < report["verdicts"][name]["errors"]["gradient"] < 1e-4
    decoding = report["verdicts"]["shared_decoding"]
    assert decoding["on"] and 0 < decoding["errors"]["logits"] < 1e-4
    assert "varlen_attention: it needs" in process.stdout
    assert min(report["tokens_per_second"].values()) > 0


def test_part_that_disagrees_is_named_with_its_error_and_a_mend(examined, monkeypatch, capsys):
    monkeypatch.setattr(Qwen2VL, "finish_logits", lambda _, __, logits: 1.01 * logits)
    status, report = examined()
    assert (status, report["fast_path"]) == (0, list(PARTS[:3]))  # a run is right without it
    assert report["verdicts"]["sparse_logits"]["errors"]["logits"] == pytest.approx(0.01, rel=0.01)
    assert "pip install --upgrade" in capsys.readouterr().out


def test_mode_that_gives_wrong_numbers_fails_the_machine(examined, monkeypatch):
    from bitsandbytes.nn import Linear4bit

    forward = Linear4bit.forward
    monkeypatch.setattr(Linear4bit, "forward", lambda layer, states: -forward(layer, states))
    status, report = examined()
    assert (status, report["right"], report["modes"]["4bit"]["verdict"]) == (1, False, "wrong")


@pytest.mark.parametrize(("name", "parts"), [("mllama", ["vision_cache", "sparse_logits"]), ("t5", ["sparse_logits"])])
def test_own_model(examined, tmp_path, name, parts):
    status, report = examined("--model", BUILDERS[name](tmp_path / "model"))
    assert (status, report["fast_path"]) == (0, parts)
    assert report["verdicts"]["packing"]["mend"] == "Nothing to install."
    assert report["verdicts"]["shared_decoding"]["reason"] == "it needs packing"


def test_own_model_is_gone_before_the_two_ranks_start(examined, tiny_model, monkeypatch):
    load, not_tried = trial_model.load_network, modes.two_processes
    weights, in_memory = [], []

    def watched_load(*arguments):
        network = load(*arguments)
        weights.extend(map(weakref.ref, network.parameters()))
        return network

    def two_processes(*arguments):
        in_memory.extend(weight() is not None for weight in weights)
        return not_tried(*arguments)

    monkeypatch.setattr(trial_model, "load_network", watched_load)
    monkeypatch.setattr(modes, "two_processes", two_processes)
    assert examined("--model", tiny_model)[0] == 0
    assert in_memory and not any(in_memory)


def test_another_file_is_not_overwritten(tmp_path, capsys):
    (other := tmp_path / "rows.json").write_text("[1]")
    assert run_here("doctor", "--output", other) == 2
    assert other.read_text() == "[1]"
    assert "Choose another --output" in capsys.readouterr().err


def test_oldest_stack_has_each_lower_bound():
    wanted = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in (each for each in wanted if each.name != "lightning"):
        (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
        assert pins[requirement.name].startswith(bound), requirement
