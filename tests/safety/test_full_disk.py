"""A full disk gives a message in every command, and leaves no damaged file."""

import resource
from contextlib import contextmanager

import pytest

import vlm_finetune as vf
from tests.support.runs import run_here


@contextmanager
def disk_full_at(size):
    """Make every write fail that would take a file beyond `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("command", ["check", "evaluate", "compare", "predict", "export"])
def test_every_command_says_that_the_disk_is_full(tiny_model, dataset, run, finished, tmp_path, capsys, command):
    answering = ["--dataset", dataset, "--max-new-tokens", 2, "--plain"]
    words = {
        "check": ["--model", tiny_model, "--dataset", dataset, "--cache-dir", tmp_path / "cache"],
        "evaluate": [run, *answering, "--output", tmp_path / "out.json"],
        "compare": [run, finished, *answering, "--output", tmp_path / "out.json"],
        "predict": [run, *answering, "--output", tmp_path / "out.jsonl"],
        "export": [run, "--output", tmp_path / "out"],
    }
    with disk_full_at(1000):
        status = run_here(command, *words[command])
    assert (status, "Error: The disk is full" in capsys.readouterr().err) == (1, True)
    assert not any((tmp_path / name).exists() for name in ("out.json", "out.html", "out"))


def test_a_full_disk_at_the_final_save_keeps_the_earlier_result(flags, run, capsys):
    weights = (run / "adapter/adapter_model.safetensors").read_bytes()
    with disk_full_at(len(weights) // 2):
        status = run_here(*flags(run, "--resume", "--max-steps", 3, "--disable-ckpt"))
    assert (status, "Error: The disk is full" in capsys.readouterr().err) == (1, True)
    assert (run / "adapter/adapter_model.safetensors").read_bytes() == weights


def test_python_gets_a_run_error(finished, tmp_path):
    with disk_full_at(1000), pytest.raises(vf.RunError, match="The disk is full"):
        vf.export(finished, tmp_path / "out")
