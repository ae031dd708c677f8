"""These run in the environment that has the `nemo` extra: `make test-nemo`."""

import json
import math
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.faults import RECIPE, fault
from tests.support.ranks import run_ranks, train_on_ranks
from tests.support.runs import assert_same_run, column, run_here, run_process, train_flags
from vlm_finetune.runs.folder import RunFolder

HAS_NEMO = find_spec("nemo") is not None
needs_nemo = pytest.mark.skipif(not HAS_NEMO, reason="needs the nemo extra")
RUN = Path("nemo_experiments/vlm_finetune/run")
SHIPPED = ["--recipe", "nemo_exp_manager"]


@pytest.fixture
def flags(tiny_model, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape = ["--max-steps", 8, "--split", "train", "--set", "nemo.schedule_options={'warmup_steps': 2}"]
    return lambda output, *more: train_flags(
        tiny_model, dataset, "unused", *shape, "--set", f"output_dir={output}", *more
    )


@pytest.mark.skipif(HAS_NEMO, reason="needs an environment without the nemo extra")
def test_missing_extra_is_named(flags, capsys):
    assert run_here(*flags(None, *SHIPPED)) == 2
    assert "[nemo]" in capsys.readouterr().err


@needs_nemo
def test_trains_stops_and_resumes_under_exp_manager(flags):
    Path("notes.txt").write_text("committed\n")
    identity = ["-c", "user.name=Tester", "-c", "user.email=tester@example.com"]
    for words in (["init"], ["add", "notes.txt"], [*identity, "commit", "--message", "Add notes"]):
        subprocess.run(["git", *words], check=True, capture_output=True)
    Path("notes.txt").write_text("a private change\n")

    train_on_ranks(1, *flags("whole", *SHIPPED))
    assert not any(b"a private change" in path.read_bytes() for path in Path("whole/nemo").rglob("*.*"))
    cosine = [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    assert column(Path("whole"), "lr") == pytest.approx([0.003 * factor for factor in [1 / 3, 2 / 3, *cosine]])
    assert Path("whole/nemo/cmd-args.log").exists()

    timed_out = run_ranks(1, *flags(None, *SHIPPED, "--set", "nemo.max_time_per_run=00:00:00:00"))
    assert timed_out.statuses == [128 + signal.SIGTERM], timed_out.output
    assert RunFolder(RUN).checkpoint_steps() == [1]

    same = [
        "--set",
        "nemo.exp_manager=true",
        "--set",
        "nemo.name=vlm_finetune",
        "--set",
        "nemo.schedule=CosineAnnealing",
    ]
    preempted = run_ranks(2, *flags(None, *RECIPE, *same, "--strategy", "fsdp2"), **fault("sigterm", step=5))
    assert preempted.statuses == [128 + signal.SIGTERM, 0], preempted.output
    assert RunFolder(RUN).checkpoint_steps() == [1, 5]

    train_on_ranks(1, *flags(None, *SHIPPED))
    assert_same_run(RUN, Path("whole"))
    assert list(RUN.parent.rglob("events.out.tfevents*"))


@needs_nemo
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("nemo.schedule=CosineAnealing", "Did you mean CosineAnnealing?"),
        ("nemo.schedule_options={'warmup': 1}", "warmup"),
        ("nemo.options={'no_such_key': 1}", "no_such_key"),
    ],
)
def test_wrong_setting_is_refused(flags, capsys, override, message):
    assert run_here(*flags(None, *SHIPPED, "--set", override)) == 2
    assert message in capsys.readouterr().err


@needs_nemo
def test_telemetry_stays_off_where_nemo_alone_would_send_it(flags):
    exporter = {"class_name": "nv_one_logger.exporter.file_exporter.FileExporter", "config": {"file_path": "sent"}}
    Path("one_logger_exporters_config.json").write_text(json.dumps({"exporters": [exporter]}))
    ours = run_process(*flags("run", *SHIPPED, "--max-steps", 3), RANK="0")
    assert ours.returncode == 0, ours.stderr
    assert "NeMo" not in ours.stdout + ours.stderr
    assert not Path("sent").exists()
    run_process("-c", "import nemo.core.optim.lr_scheduler", command=[sys.executable], RANK="0")
    assert Path("sent").exists()
