"""The GPU check's stages, as real processes that import nothing."""

import json
import sys
from contextlib import suppress

import psutil
import pytest

from benchmarks import gpu
from benchmarks.stages import Stage

HANGS = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


def test_failing_and_overlong_stages_lose_nothing(tmp_path, monkeypatch):
    programs = {
        "tests": ("print('so far'); raise SystemExit(3)", 100),
        "doctor": (HANGS, 1),
        "gradients": (f"print(len(open({str(tmp_path / 'summary.txt')!r}).readlines()), 'results before me')", 100),
    }
    stages = [Stage(name, [sys.executable, "-c", code], share) for name, (code, share) in programs.items()]
    monkeypatch.setattr(gpu, "plan", lambda *_: stages)
    (tmp_path / "benchmark.json").write_text("an earlier run's")
    assert gpu.main(["--output", str(tmp_path), "--seconds=300"]) == 1
    failed, overlong, last, target = (tmp_path / "summary.txt").read_text().splitlines()
    assert failed.startswith("tests: FAILED with status 3") and (tmp_path / "tests.log").read_text() == "so far\n"
    assert overlong.startswith("doctor: RAN OUT OF TIME")
    assert last.startswith("gradients: passed") and last.endswith("2 results before me")
    assert target.endswith("not measured.")
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "doctor.log").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("rival", "seconds", "memory", "verdict"),
    [
        ("TRL, Liger", 10, 8, ": met."),
        ("TRL, Liger", 10.1, 8, ": MISSED."),
        ("TRL, Liger", 5, 8.1, ": MISSED."),
        ("TRL", 5, 4, ": not judged"),
    ],
)
def test_result_is_held_against_the_target(tmp_path, rival, seconds, memory, verdict):
    runs = [("Ours, cold", seconds, memory, True), (rival, 40, 8, True), ("TRL, weak, Liger", 1, 1, False)]
    runs = [dict(zip(("name", "train_seconds", "memory_gb", "is_main_job"), run, strict=True)) for run in runs]
    (path := tmp_path / "benchmark.json").write_text(json.dumps({"device": "H100", "epochs": 3, "runs": runs}))
    assert verdict in gpu.against_target(path, small=False)
