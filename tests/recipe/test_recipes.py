import json

import pytest

from tests.support.runs import run_here
from vlm_finetune.config.recipe import build_settings, load_recipe, saved_settings
from vlm_finetune.config.recipe.loading import shipped_recipes


@pytest.fixture
def resolve(capsys):
    def resolved(*flags):
        assert run_here(*flags, "--print-recipe") == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return resolved


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipe_is_valid(name):
    assert build_settings(load_recipe(name)).data.dataset


def test_quickstart_is_the_default_and_does_not_leak(resolve):
    assert resolve() == resolve("--recipe", "quickstart")
    for own in (resolve("--dataset", "mine.jsonl"), resolve("--set", "data.dataset=mine.jsonl")):
        assert (own["model"]["max_image_tokens"], own["data"]["gbs"], own["data"]["val_fraction"]) == (None, None, 0)
        assert (own["lora"]["rank"], own["lora"]["alpha"], own["evaluation"]["compare"]) == (16, 32, False)


def test_flags_beat_the_recipe_and_set_beats_flags(resolve):
    assert resolve("--gbs", 2)["data"]["gbs"] == 2
    assert resolve("--set", "data.gbs=3", "--gbs", 2)["data"]["gbs"] == 3


@pytest.mark.parametrize(
    ("path", "text", "value"),
    [
        ("model.name", "Qwen/Qwen2-VL", "Qwen/Qwen2-VL"),
        ("data.prompt", "Name it, then say a=b.", "Name it, then say a=b."),
        ("data.prompt", "007", "007"),
        ("data.prompt", "1.50", "1.50"),
        ("optimizer.lr", "1e-4", 1e-4),
        ("optimizer.betas", "(0.9, 0.95)", [0.9, 0.95]),
        ("lora.targets", "*_proj", ["*_proj"]),
        ("lora.targets", "[qv]_proj", ["[qv]_proj"]),
        ("lora.targets", "q_proj,v_proj", ["q_proj", "v_proj"]),
        ("lora.targets", "[q_proj, v_proj]", ["q_proj", "v_proj"]),
        ("lora.targets", "['q_proj']", ["q_proj"]),
        ("lora.use_rslora", "true", True),
        ("trainer.gradient_clip_val", "None", None),
        ("trainer.val_check_interval", "50", 50),
        ("trainer.max_time", "00:01:00:00", "00:01:00:00"),
    ],
)
def test_set_reads_the_type_of_the_field(resolve, path, text, value):
    section, name = path.split(".")
    assert resolve("--set", f"{path}={text}")[section][name] == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.rnak=8", "Did you mean lora.rank?"),
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("gbs=4", "Did you mean data.gbs?"),
        ("trainer.max_tim=4", "Did you mean trainer.max_time?"),
        ("lora.rank=big", "lora.rank must be a whole number, not 'big'"),
        ("lora.rank=1.5", "must be a whole number"),
        ("lora.rank=true", "must be a whole number"),
        ("lora.targets=[1]", "lora.targets must be a list"),
        ("optimizer.eps=small", "optimizer.eps must be a number"),
        ("trainer.detect_anomaly=3", "must be true or false"),
        ("trainer.accumulate_grad_batches=2", "use --gbs and --mbs"),
        ("schedule.name=steep", "one of linear, cosine, constant"),
        ("lora.rank", "PATH=VALUE"),
    ],
)
def test_wrong_override_is_refused(capsys, override, message):
    assert run_here("--set", override, "--print-recipe") == 2
    assert message in capsys.readouterr().err


def test_all_problems_are_reported_together(capsys):
    assert run_here("--gbs", 0, "--lr", "nan", "--val-fraction", 1) == 2
    message = capsys.readouterr().err
    assert all(flag in message for flag in ("3 problems", "--gbs", "--lr", "--val-fraction"))


LOGGING_RECIPE = """
import fiddle as fdl
from lightning.pytorch.loggers import CSVLogger
from vlm_finetune import default_recipe

def logged():
    config = default_recipe()
    config.data.dataset = "mine.jsonl"
    config.trainer.logger = fdl.Config(CSVLogger, save_dir="logs")
    return config

def misspelt():
    config = default_recipe()
    config.data.datset = "mine.jsonl"
"""


def test_python_recipe_survives_json(resolve, tmp_path):
    (tmp_path / "mine.py").write_text(LOGGING_RECIPE)
    printed = resolve("--recipe", f"{tmp_path}/mine.py:logged")
    (tmp_path / "recipe.json").write_text(json.dumps(printed))
    assert resolve("--recipe", tmp_path / "recipe.json") == printed
    assert build_settings(load_recipe(str(tmp_path / "recipe.json"))).trainer.extra["logger"].save_dir == "logs"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine.py:misspelt", "mine.py:14"),
        ("mine.py", "no function recipe()"),
        ("quikstart", "Did you mean quickstart?"),
    ],
)
def test_wrong_recipe_is_refused(capsys, tmp_path, monkeypatch, reference, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(LOGGING_RECIPE)
    assert run_here("--recipe", reference) == 2
    assert message in capsys.readouterr().err


def test_json_recipe_runs_no_code(capsys, tmp_path):
    made = tmp_path / "made"
    recipe = {"data": {"dataset": "x"}, "trainer": {"logger": {"$class": "os.mkdir", "path": str(made)}}}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    assert run_here("--recipe", tmp_path / "recipe.json") == 2
    assert "os.mkdir" in capsys.readouterr().err
    assert saved_settings(tmp_path / "recipe.json").trainer.extra == {}
    assert not made.exists()
