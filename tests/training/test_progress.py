"""What a run says while the user waits."""

import re
import time

import pytest

from tests.support.runs import run_here, train_flags
from vlm_finetune import module
from vlm_finetune.commands.cli.main import COMMANDS
from vlm_finetune.commands.cli.parser import Command
from vlm_finetune.engine.vision import encoder
from vlm_finetune.models.families.idefics import Idefics
from vlm_finetune.training.callbacks import progress
from vlm_finetune.training.callbacks.progress import TimeLeft
from vlm_finetune.utils import terminal


@pytest.mark.parametrize("stores_features", [True, False])
def test_time_left_is_right_at_every_step(stores_features):
    tower_seconds = [36.0] * 4 + [0.0 if stores_features else 36.0] * 8
    estimate = TimeLeft(steps_per_epoch=4)
    for step, seconds in enumerate(tower_seconds, 1):
        estimate.add_step(12 + seconds, seconds)
        expected = sum(12 + later for later in tower_seconds[step:])
        assert estimate.seconds(12 - step, stores_features) == pytest.approx(expected)


def test_a_run_does_not_count_the_tower_for_later_epochs(tiny_model, dataset, tmp_path, monkeypatch, capsys):
    """The run gets a clock that only the vision tower moves, by an hour for each image."""
    hours, encode = [], Idefics.encode_image

    class Clock:
        perf_counter = staticmethod(lambda: 3600.0 * len(hours))

    monkeypatch.setattr(Idefics, "encode_image", lambda *arguments: hours.append(1) or encode(*arguments))
    monkeypatch.setattr(encoder, "time", Clock)
    monkeypatch.setattr(progress, "time", Clock)
    monkeypatch.setattr(terminal, "LOG_LINE_SECONDS", 0)
    flags = train_flags(tiny_model, dataset, tmp_path / "run", "--epochs", 2, "--cache-dir", tmp_path / "cache")
    assert run_here(*flags) == 0
    left = re.findall(r"^Step \d/8 .* (\S+) left$", capsys.readouterr().err, re.MULTILINE)
    assert left[0] != "0:00:00"
    assert left[3:] == ["0:00:00"] * 5


def test_a_command_that_prints_nothing_shows_that_it_works(monkeypatch, capsys):
    def wait_for(text):
        said, deadline = "", time.monotonic() + 60
        while text not in said and time.monotonic() < deadline:
            time.sleep(0.05)
            said += capsys.readouterr().err
        assert text in said

    def silent(_):
        wait_for("Still working, after")
        with terminal.ProgressBar("Counting", 3):
            wait_for("Counting 0/3")
        return 0

    monkeypatch.setattr(terminal, "LOG_LINE_SECONDS", 0.1)
    monkeypatch.setattr("vlm_finetune.commands.cli.main.heartbeat", terminal.heartbeat)
    monkeypatch.setitem(COMMANDS, "doctor", Command("", lambda _: None, silent))
    assert run_here("doctor") == 0


def test_the_middle_of_a_batch_gives_no_time_left(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "LOG_LINE_SECONDS", 0)
    with terminal.ProgressBar("Answering", 100) as bar:
        bar.advance(1, is_even=False)
        bar.advance(49)
    assert ["left" in line for line in capsys.readouterr().err.splitlines()] == [False, True]


def test_the_comparison_is_announced_before_it_begins(tiny_model, dataset, tmp_path, monkeypatch, capsys):
    said_before = []
    monkeypatch.setattr(module, "speed_up", lambda *_: said_before.append(capsys.readouterr().out))
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, "--max-steps", 1)) == 0
    assert [line.split()[0] for line in said_before[0].splitlines()[-2:]] == ["Loading", "Checking"]


def test_encoding_the_validation_images_is_not_charged_to_a_step(tiny_model, dataset, tmp_path, monkeypatch):
    tower_seconds, add_step = [], TimeLeft.add_step

    def recording(self, seconds, tower):
        tower_seconds.append(tower)
        add_step(self, seconds, tower)

    monkeypatch.setattr(TimeLeft, "add_step", recording)
    flags = "--val-fraction", 0.3, "--gbs", 16, "--epochs", 2, "--cache-dir", tmp_path / "cache"
    assert run_here(*train_flags(tiny_model, dataset, tmp_path / "run", *flags)) == 0
    assert [seconds > 1e-9 for seconds in tower_seconds] == [True, False]
