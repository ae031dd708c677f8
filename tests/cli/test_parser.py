import json

import pytest

from tests.support.runs import run_here

ROWS = ["--dataset", "--dataset-config", "--split", "--image-root", "--image-column", "--answer-column"]
TRAINING = [*ROWS, "--eval-dataset", "--eval-split", "--recipe", "--dataset_name", "--dataset_subset"]


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *((command, flag) for command in ("train", "check") for flag in TRAINING),
        *((command, flag) for command in ("evaluate run", "predict run") for flag in ROWS),
    ],
)
def test_a_repeated_flag_that_names_data_is_refused(command, flag, capsys):
    assert run_here(*command.split(), flag, "one", f"{flag}=two") == 2
    assert f"{flag} is given twice, as one and as two" in capsys.readouterr().err


def test_a_repeat_that_loses_no_data_is_taken(capsys):
    assert run_here("--dataset", "one", "--dataset", "one", "--gbs", 2, "--gbs", 3, "--print-recipe") == 0
    data = json.loads(capsys.readouterr().out)["data"]
    assert (data["dataset"], data["gbs"]) == ("one", 3)
