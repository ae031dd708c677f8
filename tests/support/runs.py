"""Ways to run the product: in this process, which is quick, or as users do."""

import os
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from tests.support.data import read_jsonl
from tests.support.reference import relative_error
from vlm_finetune import Settings
from vlm_finetune.commands.cli.main import main

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "vlm_finetune"]


def make_settings(model, dataset, **values):
    """`data__gbs=4` sets `data.gbs`."""
    settings = Settings()
    settings.model.name, settings.data.dataset = str(model), str(dataset)
    settings.model.precision, settings.trainer.accelerator = "fp32", "cpu"
    for path, value in values.items():
        *parents, name = path.split("__")
        setattr(reduce(getattr, parents, settings), name, value)
    return settings


def train_flags(model, dataset, output, *more):
    flags = ["--model", model, "--dataset", dataset, "--output-dir", output, "--accelerator", "cpu"]
    return replacing(*flags, "--precision", "fp32", "--gbs", 4, "--lr", 0.003, *more)


def replacing(*words):
    """A test's own dataset takes the place of its helper's. The command line would refuse two."""
    words = [str(word) for word in words]
    for flag in ("--dataset", "--eval-dataset", "--split"):
        while words.count(flag) > 1:
            del words[words.index(flag) : words.index(flag) + 2]
    return words


def run_here(*words):
    """The exit status."""
    return main([str(word) for word in words])


def own_cache(tmp_path_factory):
    """Return a context in which the product has an empty cache. Afterwards, all variables are as they were."""
    cache = tmp_path_factory.mktemp("cache")
    return patch.dict(os.environ, XDG_CACHE_HOME=str(cache))


def environment(**more):
    """Child processes import this checkout, and never reach for the Hub."""
    return {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", **more}


def without_heartbeat(log):
    """Whether a command says that it is still working depends on how busy the machine is."""
    return re.sub(r"(?m)^Still working, after .*\n", "", log)


def run_process(*words, command=COMMAND, timeout=600, cwd=None, **variables):
    done = subprocess.run(
        [*command, *map(str, words)],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    done.stderr = without_heartbeat(done.stderr)
    return done


def column(run, name):
    return [line[name] for line in read_jsonl(run / "metrics.jsonl") if name in line]


def assert_same_run(run, expected, tolerance=1e-4, weights="adapter/adapter_model.safetensors", zero=1e-12):
    """One loss curve and one result."""
    for name in ("step", "supervised_tokens", "lr"):
        assert column(run, name) == column(expected, name)
    for name in ("loss", "grad_norm", "val_loss"):
        assert column(run, name) == pytest.approx(column(expected, name), rel=tolerance, abs=zero)
    found, wanted = load_file(run / weights), load_file(expected / weights)
    assert found.keys() == wanted.keys()
    assert max(relative_error(found[name], wanted[name]) for name in wanted) <= tolerance


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
