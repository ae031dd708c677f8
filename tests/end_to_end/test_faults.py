import subprocess
import time

import psutil
import pytest

from tests.support.faults import RECIPE, fault
from tests.support.ranks import run_ranks
from tests.support.runs import COMMAND, column, environment, run_here, run_process
from vlm_finetune.runs.folder import RunFolder

pytestmark = pytest.mark.slow


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("rank", "strategy", "message"), [(0, "ddp", "Rank 0 has ended"), (1, "fsdp2", "Rank 1 was ended by SIGKILL")]
)
def test_a_rank_that_dies_ends_the_run_and_leaves_no_orphan(flags, tmp_path, rank, strategy, message):
    words = flags(tmp_path / "run", *RECIPE, "--devices", 2, "--strategy", strategy)
    variables = environment(**fault("kill", step=2, rank=rank), FAULT_PIDS=str(tmp_path))
    ended = subprocess.run([*COMMAND, *words], env=variables, timeout=600, capture_output=True, text=True)
    assert ended.returncode not in (0, 2)
    assert (ended.stderr.count("Error:"), ended.stderr.count(message), ended.stderr.count("Traceback")) == (1, 1, 0)
    pids, deadline = [int(path.stem) for path in tmp_path.glob("*.pid")], time.monotonic() + 60
    assert len(pids) == 2
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_under_another_launcher_a_lost_rank_is_a_message(flags, tmp_path):
    outcome = run_ranks(2, *flags(tmp_path, *RECIPE), **fault("kill", step=2, rank=1))
    assert outcome.statuses == [1, -9]
    assert "Another rank has ended" in outcome.output
    assert "Traceback" not in outcome.output


def test_nan_on_one_rank_stops_all_and_names_the_rows(flags, tmp_path):
    outcome = run_ranks(2, *flags(tmp_path, *RECIPE, "--save-every", 1), **fault("nan", step=2, rank=1))
    assert outcome.statuses == [1, 0]
    assert outcome.output.count("Step 3 has a loss of nan") == 1
    assert outcome.output.partition("Its rows:")[2].count("rows.jsonl:") == 4
    assert column(tmp_path, "step") == RunFolder(tmp_path).checkpoint_steps() == [1, 2]


def test_out_of_memory_names_the_settings_that_help(flags, tmp_path):
    outcome = run_ranks(1, *flags(tmp_path, *RECIPE, "--mbs", 4), **fault("out of memory", step=1))
    assert outcome.statuses == [1]
    assert all(words in outcome.output for words in ("Out of memory", "--mbs 2", "--gradient-checkpointing"))
    assert "Traceback" not in outcome.output


def test_a_failure_in_validation_ends_the_loader_processes(flags, tmp_path):
    words = flags(tmp_path, *RECIPE, "--set", "data.workers=1")
    ended = run_process(*words, timeout=120, **fault("out of memory in validation", step=1))
    assert (ended.returncode, ended.stderr.count("Out of memory")) == (1, 1)


@pytest.mark.parametrize("more", [[], ["--resume"]])
def test_two_runs_cannot_write_one_folder(flags, tmp_path, more):
    with RunFolder(tmp_path).locked():
        second = run_ranks(1, *flags(tmp_path, *more))
    assert second.statuses == [2]
    assert "Another run is writing" in second.output
    assert run_here(*flags(tmp_path, "--max-steps", 1)) == 0
