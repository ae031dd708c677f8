"""We replace or remove only what we can tell that we wrote."""

import hashlib
import json
import shutil

import pytest
import torch

import vlm_finetune as vf
from tests.support.runs import make_settings, run_here, snapshot
from tests.support.steps import quiet_trainer
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO
from vlm_finetune.utils import cache
from vlm_finetune.utils.ownership import FILE_LIST, own_files, writing_folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def publish(folder, files, **options):
    with writing_folder(folder, **options) as staged:
        write(staged, files)


def texts(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != FILE_LIST]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_second_write_replaces_our_files_and_keeps_the_users(tmp_path, capsys):
    folder = tmp_path / "result"
    publish(folder, {"weights": "1", "old-shard": "1", "config": "1", "extra": "1", "README.md": "1"})
    write(
        folder, {"NOTES.md": "mine", "merged/weights": "mine", "config": "edit", "extra": "edit", "README.md": "edit"}
    )
    publish(folder, {"weights": "2", "config": "2", "README.md": "2"})
    kept = {"NOTES.md": "mine", "merged/weights": "mine", "extra": "edit", "README.md": "edit", "config.edited": "edit"}
    assert texts(folder) == {"weights": "2", "config": "2", **kept}
    assert own_files(folder) == ["config", "weights"]
    assert "kept as config.edited" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["result"]


def test_a_users_file_under_one_of_our_names_stops_the_write(tmp_path):
    write(tmp_path, {"weights": "mine"})
    with pytest.raises(vf.UserError, match="weights that vlm-finetune did not write"):
        publish(tmp_path, {"config": "1", "weights": "1"})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("weights", "mine")]


def test_a_list_of_files_cannot_reach_outside_its_folder(tmp_path):
    write(tmp_path, {"thesis.txt": "mine"})
    listed = {"files": {"../thesis.txt": [hashlib.sha256(b"mine").hexdigest()]}}
    folder = write(tmp_path / "result", {FILE_LIST: json.dumps(listed)})
    assert own_files(folder) == []
    publish(folder, {"weights": "1"})
    assert (tmp_path / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_export_to_one_folder_is_refused(finished, tmp_path, capsys, exists):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    with writing_folder(output, must_be_empty=True) as staged:
        write(staged, {"weights": "first"})
        assert run_here("export", finished, "--output", output) == 2
    assert "Another command is writing" in capsys.readouterr().err
    assert texts(output) == {"weights": "first"}


def test_save_loses_nothing_in_any_folder(tiny_model, dataset, tmp_path, monkeypatch):
    settings = make_settings(tiny_model, dataset, fast__plain=True)
    module = vf.FinetuneModule(settings)
    quiet_trainer(max_steps=1).fit(module, vf.FinetuneDataModule(settings))
    data = write(shutil.copytree(dataset.parent, tmp_path / "data"), {"README.md": "About my data."})
    other_model = write(tmp_path / "model", {"model.safetensors": "weights", "tokenizer.json": "another"})
    write(tmp_path, {"file": "mine"})
    (tmp_path / "link").symlink_to(data)
    before = snapshot(tmp_path)
    for refused in (other_model, tmp_path / "file"):
        with pytest.raises(vf.UserError, match="Choose a new folder"):
            module.save(refused)
    assert snapshot(tmp_path) == before

    monkeypatch.chdir(data)
    for folder in (data, tmp_path / "link", "."):
        module.save(folder)
    assert before.items() <= snapshot(tmp_path).items()
    assert (tmp_path / "link").is_symlink()
    assert "adapter_model.safetensors" in own_files(data)
    assert not list(data.glob("*.edited*"))


@pytest.mark.parametrize("name", ["sources.json", "skipped_rows.jsonl", "recipe.json", "summary.json"])
@pytest.mark.parametrize("more", [[], ["--resume"]])
def test_train_refuses_a_folder_with_a_users_file_under_one_of_its_names(flags, tmp_path, capsys, name, more):
    write(tmp_path, {name: '{"seed": 1}'})
    assert run_here(*flags(tmp_path, *more)) == 2
    assert f"already contains {name}" in capsys.readouterr().err
    assert texts(tmp_path) == {name: '{"seed": 1}'}


@pytest.mark.parametrize("steps", [2, 3])
def test_a_resume_keeps_what_the_user_added(flags, run, steps):
    mine = {"adapter/NOTES.md": "notes", "adapter/README.md": "my card", "adapter/merged/config.json": "{}"}
    write(run, mine | {"checkpoints/.step-00000001.partial/rank-00000.safetensors": "left by a kill"})
    weights = (run / "adapter/adapter_model.safetensors").read_bytes()
    assert run_here(*flags(run, "--resume", "--max-steps", steps)) == 0
    assert {name: (run / name).read_text() for name in mine} == mine
    assert ((run / "adapter/adapter_model.safetensors").read_bytes() == weights) == (steps == 2)
    assert not list(run.rglob("*.partial")) + list(run.rglob("*.edited"))


def test_checkpoints_replace_and_remove_only_their_own_files(tmp_path):
    io, state = AdapterCheckpointIO(), {"weight": torch.ones(2)}
    with pytest.raises(vf.UserError, match="not just an earlier checkpoint"):
        io.save_checkpoint(state, write(tmp_path / "data", {"rows.jsonl": "mine"}))
    for _ in range(2):
        io.save_checkpoint(state, tmp_path / "step-1")
    io.remove_checkpoint(write(tmp_path / "step-1", {"NOTES.md": "mine"}))
    assert texts(tmp_path) == {"data/rows.jsonl": "mine", "step-1.kept/NOTES.md": "mine"}


def test_check_replaces_only_its_own_report(tiny_model, dataset, tmp_path, capsys):
    def check(name):
        return run_here("check", "--model", tiny_model, "--dataset", dataset, "--report", tmp_path / name)

    evaluation = '<meta name="generator" content="vlm-finetune"><title>Evaluation of run</title>'
    write(tmp_path, {"index.html": "<p>mine</p>", "evaluation.html": evaluation})
    (tmp_path / "link.html").symlink_to(tmp_path / "index.html")
    before = snapshot(tmp_path)
    assert [check(name) for name in ("index.html", "evaluation.html", "link.html")] == [2, 2, 2]
    assert capsys.readouterr().err.count("Choose another --report") == 3
    assert snapshot(tmp_path) == before
    assert [check("report.html"), check("report.html")] == [0, 0]


def test_a_full_cache_evicts_none_of_the_users_files(tmp_path):
    md5 = hashlib.md5(b"mine").hexdigest()
    names = ["features/train/cats.features", "features/train/cats.features.csv", "features/bytes", "features/lock"]
    names += [f"index/{md5}/a", f"copies/{md5}/a", f"copies/{md5}-backup/a"]
    write(tmp_path, dict.fromkeys([*names, f"features/{md5}/{md5}.features"], "content"))
    cache.trim(tmp_path, 0)
    assert {name for name, text in texts(tmp_path).items() if text == "content"} == set(names)
