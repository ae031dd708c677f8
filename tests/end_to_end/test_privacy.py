"""Nothing private leaves the machine: every byte for W&B and the Hub, and of an export, is searched for markers."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText

from tests.support import rewards
from tests.support.data import draw, write_jsonl
from tests.support.hub_server import signed_in_hub
from tests.support.runs import ROOT, make_settings, run_here, train_flags
from tests.support.wandb_log import as_dict, of_kind, offline_wandb, read_records, series
from tests.support.wandb_server import online_wandb
from vlm_finetune.commands.check.notes import upload_facts
from vlm_finetune.commands.train.wandb_run import open_wandb_run
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.config.sharing import public_copy, public_name, public_recipe
from vlm_finetune.models.spec import load_spec
from vlm_finetune.runs.card import model_card
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.ownership import writing_folder

FOLDER, PROMPT, ROW = "secretfolder", "secretprompt", "secretrow"
TOOLS = [{"type": "function", "function": {"name": PROMPT, "parameters": {"type": "object", "properties": {}}}}]
TEMPLATE_WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for turn in messages %}{{ turn.role }}:{{ turn.content if turn.role == 'tool' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "<end_of_utterance>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def write_inputs(home, tiny_model, earlier_run):
    """Put every kind of input under `home`, which is also a git repository, and return the flags that name them."""
    model = shutil.copytree(tiny_model, home / "base")
    config = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"merges_file": str(model / "merges.txt")}))
    start = shutil.copytree(earlier_run / "adapter", home / "start")
    template = home / "template.jinja"
    template.write_text(TEMPLATE_WITH_TOOLS)
    reward = shutil.copy(rewards.__file__, home / "reward.py")
    (home / "schema.json").write_text(json.dumps({"type": "object"}))
    # Two files of one name, which a mix tells apart by the names of their folders.
    files = []
    for number, folder in enumerate([home, home / f"more_{FOLDER}"]):
        images = [draw(folder / f"{seed}.png", 20 + 2 * number + seed).name for seed in range(2)]
        rows = [{"image": image, "question": f"What is {ROW}?", "answer": ROW} for image in images]
        files.append(write_jsonl(folder / "rows.jsonl", rows))
    (home / "train.py").write_text(f"# {FOLDER}\n")
    for words in (["init"], ["remote", "add", "origin", str(home / "remote.git")]):
        subprocess.run(["git", *words], cwd=home, check=True, capture_output=True)
    return [
        *train_flags(model, files[0], home / "run", "--mix", f"{files[1]}=2", "--val-fraction", 0.5, "--gbs", 2),
        *("--init-from", start, "--chat-template", template, "--cache-dir", home / "cache"),
        *("--objective", "grpo", "--reward", f"{reward}:vowels", "--generations", 2, "--max-new-tokens", 2),
        *("--prompt", PROMPT, "--system", PROMPT, "--tools", json.dumps(TOOLS)),
        *("--set", f"evaluation.json_schema={home / 'schema.json'}", "--set", f"trainer.default_root_dir={home}"),
        *("--set", "evaluation.max_new_tokens=2", "--max-steps", 1, "--plain"),
    ]


def read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def containing(marker, files):
    return [name for name, content in files.items() if marker in name or marker.encode() in content]


@pytest.fixture(scope="module")
def sent(tiny_model, uninterrupted, tmp_path_factory):
    """One run with W&B, its artifact and the Hub, and all that each of them was given."""
    root = tmp_path_factory.mktemp("privacy")
    home, run = root / FOLDER, root / FOLDER / "run"
    flags = write_inputs(home, tiny_model, uninterrupted)
    flags += ["--wandb-project", "tests", "--wandb-artifact", "--push-to-hub", "tuned"]
    with pytest.MonkeyPatch.context() as patch, offline_wandb(patch, root), signed_in_hub(patch, root) as hub:
        patch.chdir(home)
        patch.setattr(sys, "argv", [str(home / "train.py"), *map(str, flags)])
        patch.setenv("WANDB_PROGRAM", sys.argv[0])
        patch.setenv("WANDB_SAVE_CODE", "true")  # as a team's settings may
        assert run_here(*flags) == 0
    (records,) = read_records(run)
    (model,) = (artifact for artifact in of_kind(records, "artifact") if artifact.type == "model")
    return SimpleNamespace(
        run=run,
        records=records,
        hub=hub.files["me/tuned"],
        artifact={entry.path: Path(entry.local_path).read_bytes() for entry in model.manifest.contents},
        wandb={f"{record.WhichOneof('record_type')} {record.num}": record.SerializeToString() for record in records}
        | read_files(next(run.glob("wandb/offline-run-*/files"))),
    )


@pytest.mark.parametrize("marker", [FOLDER, PROMPT, ROW])
@pytest.mark.parametrize("receiver", ["hub", "artifact", "wandb"])
def test_no_path_prompt_or_row_is_sent(sent, receiver, marker):
    files = getattr(sent, receiver)
    assert len(files) > 5
    assert containing(marker, files) == []


def test_wandb_gets_no_image_and_nothing_about_the_machine(sent):
    assert not list(sent.run.glob("wandb/*/files/**/*.*"))
    assert [artifact.type for artifact in of_kind(sent.records, "artifact")] == ["model"]
    assert socket.gethostname() not in [run.host for run in of_kind(sent.records, "run")]
    assert containing(sys.prefix, sent.wandb) == []


def test_the_requests_of_an_online_run_name_no_path_and_no_host(sent, tmp_path, monkeypatch):
    """The client adds some fields only when it talks to a server, so the offline log does not show them."""
    home = sent.run.parent
    monkeypatch.chdir(home)
    monkeypatch.setenv("WANDB_PROGRAM", str(home / "train.py"))
    monkeypatch.setenv("WANDB_HOST", FOLDER)
    recipe = json.loads((sent.run / "recipe.json").read_text())
    with offline_wandb(monkeypatch, tmp_path), online_wandb(monkeypatch) as server:
        logger = open_wandb_run(saved_settings(sent.run / "recipe.json"), RunFolder(home / "online"), recipe)
        logger.log_metrics({"train/loss": 1.0}, step=1)
        logger.close(json.loads((sent.run / "summary.json").read_text()), artifact=None)
    requests = {f"{number} {path}": body for number, (path, body) in enumerate(server.requests)}
    assert containing("train/loss", requests)
    for marker in (FOLDER, PROMPT, sys.prefix, f'"{socket.gethostname()}"'):
        assert containing(marker, requests) == []


def test_wandb_still_gets_the_settings_and_the_metrics_of_each_dataset(sent):
    config = as_dict(of_kind(sent.records, "run")[0].config.update)
    assert (config["model"]["name"], config["objective"]["rewards"]) == ("base", ["vowels=1"])
    assert config["data"]["mix"] == [{"dataset": "rows.jsonl", "weight": 2}]
    summary = json.loads((sent.run / "summary.json").read_text())
    for public, local in [("rows", f"{FOLDER}_rows"), ("rows_2", f"more_{FOLDER}_rows")]:
        assert series(sent.records, f"val/reward/{public}") == {1: summary[f"val_reward/{local}"]}


def test_the_local_adapter_finds_its_base_and_the_uploaded_one_takes_it(sent, tmp_path, capsys):
    base = sent.run.parent / "base"
    assert PeftConfig.from_pretrained(sent.run / "adapter").base_model_name_or_path == str(base)
    bare = shutil.copytree(sent.run / "adapter", tmp_path / "bare")
    question = ["--prompt", "Say hi.", "--max-new-tokens", 1, "--plain"]
    assert run_here("predict", bare, *question) == 0

    assert sent.hub == sent.artifact
    (downloaded := tmp_path / "downloaded").mkdir()
    for name, content in sent.hub.items():
        (downloaded / name).write_bytes(content)
    PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), downloaded)
    assert run_here("predict", downloaded, *question) == 2
    assert "Pass --model" in capsys.readouterr().err
    assert run_here("predict", downloaded, "--model", base, *question) == 0


def test_an_export_has_no_path(sent):
    merged = sent.run.parent / "merged"
    assert run_here("export", sent.run, "--output", merged) == 0
    assert containing(FOLDER, read_files(merged)) == []
    assert "dataset        'rows.jsonl'" in (merged / "README.md").read_text()


def test_only_the_files_that_we_wrote_are_uploaded(tmp_path):
    result, ours = tmp_path / "adapter", {"README.md": b"card", "templates/tools.jinja": b"template"}
    with writing_folder(result) as staged:
        (staged / "templates").mkdir()
        for name, content in ours.items():
            (staged / name).write_bytes(content)
    (result / "merged").mkdir()
    for name in ("NOTES.md", "merged/model.safetensors"):
        (result / name).write_text(ROW)
    assert read_files(public_copy(result)) == ours

    (result / "README.md").write_text(ROW)
    assert list(read_files(public_copy(result))) == ["templates/tools.jinja"]


def test_only_a_name_from_the_hub_keeps_more_than_its_last_part(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    for folder in ("hub/datasets--me--receipts", "hub/models--me--base", "me/base"):
        Path(folder).mkdir(parents=True)
    names = {"me/receipts": "me/receipts", "me/base": "base", "deleted/folder": "folder", "~/a/b/": "b", ".": "."}
    names |= {"/a/*.tar": "*.tar", "builtin:parcels": "builtin:parcels"}
    assert {name: public_name(name) for name in names} == names


def test_text_for_other_libraries_is_hidden_and_prompts_are_told_apart():
    logger = {"$class": "lightning.pytorch.loggers.comet.CometLogger", "api_key": PROMPT}
    recipe = {
        "trainer": {"logger": [logger], "default_root_dir": FOLDER},
        "lora": {"bias": "all"},
        "nemo": {"options": {"neptune_logger_kwargs": {"api_key": PROMPT}}, "schedule_options": {"warmup_steps": 2}},
        "evaluation": {"json_schema": {"description": PROMPT}},
        "data": {"prompt": PROMPT, "mix": [{"dataset": f"/{FOLDER}/a.csv", "prompt": f"{PROMPT}!"}]},
    }
    public = public_recipe(recipe, with_prompt=False)
    assert PROMPT not in str(public) and FOLDER not in str(public)
    assert public["data"]["prompt"] != public["data"]["mix"][0]["prompt"]
    assert (public["trainer"]["logger"], public["lora"]) == ([logger["$class"]], {"bias": "all"})
    assert public["nemo"]["schedule_options"] == {"warmup_steps": 2}


def test_the_old_default_in_a_saved_recipe_is_no_request_for_rows():
    recipe = ROOT / "tests/fixtures/format_1/finished/recipe.json"
    assert json.loads(recipe.read_text())["wandb"]["table_rows"] == 16
    assert saved_settings(recipe).wandb.table_rows == 0


def test_the_card_shows_the_prompt_on_request(tiny_model):
    settings = make_settings(tiny_model, "rows.jsonl", data__prompt=PROMPT, hub__card_prompt=True)
    card = model_card(load_spec(settings.model), settings, torch.float32, steps=1, exported=False)
    assert f"prompt         {PROMPT!r}" in card.text


@pytest.mark.parametrize(("commit", "named"), [(None, None), ("0" * 40, "acme/base")])
def test_an_export_names_an_absent_base_model_only_if_it_came_from_the_hub(tiny_model, commit, named):
    spec = load_spec(make_settings(tiny_model, "rows.jsonl").model)
    settings = make_settings("acme/base", "rows.jsonl", model__full=True, model__revision=commit)
    card = model_card(spec, settings, torch.float32, steps=1, exported=True)
    assert card.data.base_model == named
    assert ("acme" in card.content) == bool(named)


def test_the_plan_says_what_is_sent_and_names_the_flag():
    def facts(**values):
        return dict(upload_facts(make_settings("model", "rows.jsonl", **values)))

    assert facts() == {}
    unasked = facts(wandb__project="tests", hub__repo="me/tuned")
    assert "No images" in unasked["W&B"] and "--wandb-rows" in unasked["W&B"]
    assert "private repository me/tuned" in unasked["Hub"]
    asked = facts(wandb__project="tests", wandb__table_rows=4, objective__name="grpo")
    assert "training rows: up to 4 rows each, with images" in asked["W&B"]
