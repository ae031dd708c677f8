import json

import pytest
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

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


def test_the_arguments_of_a_sweep_reach_any_setting(capsys):
    parameters = {"lora.rank": 8, "lora.targets": ["q_proj"], "data.prompt": "Is a=b here?", "optimizer.lr": None}
    parameters |= {"train-vision": True, "use-liger": False, "model.full": False, "seed": 3}
    words = create_sweep_command_args({"args": {name: {"value": value} for name, value in parameters.items()}})["args"]
    assert run_here("--recipe", "liger_qwen2_vl", *words, "--print-recipe") == 0
    recipe = json.loads(capsys.readouterr().out)
    assert (recipe["lora"]["rank"], recipe["lora"]["targets"], recipe["seed"]) == (8, ["q_proj"], 3)
    assert (recipe["data"]["prompt"], recipe["optimizer"]["lr"]) == ("Is a=b here?", None)
    assert [recipe["model"][name] for name in ("train_vision", "use_liger", "full")] == [True, False, False]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lora.rnak=8", "Did you mean lora.rank?"),
        ("--lora.rank 8", "as --lora.rank=VALUE"),
        ("--full=maybe", "argument --full: must be one of"),
        ("evaluate run --lora.rank=8", "Unknown argument --lora.rank"),
        ("evaluate --plain nowhere", "nowhere does not exist"),
    ],
)
def test_wrong_paths_and_switches_are_explained(words, message, capsys):
    assert run_here(*words.split()) == 2
    assert message in capsys.readouterr().err
