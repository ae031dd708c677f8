"""A base model from the Hub, as a cache that holds two commits of it. Nothing is asked of the Hub itself."""

import errno
import json
import re
import shutil

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError
from transformers import AutoModelForImageTextToText

from tests.support.runs import assert_same_run, column, run_here
from tests.support.tiny import save_tiny_idefics
from vlm_finetune import UserError
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models import signature, weight_files
from vlm_finetune.models.spec import load_spec, loading_errors

NAME, FIRST, SECOND = "me/base", "a" * 40, "b" * 40


@pytest.fixture
def repository(tiny_model, tmp_path, monkeypatch):
    folder = tmp_path / "hub/models--me--base"
    shutil.copytree(tiny_model, folder / "snapshots" / FIRST)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(FIRST)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def test_a_run_keeps_its_commit_when_the_branch_moves(repository, flags, uninterrupted, tmp_path, capsys):
    run = tmp_path / "run"
    words = flags(run, "--model", NAME, "--save-every", 7, "--set", "model.trust_remote_code=true")
    assert run_here(*words) == 0
    save_tiny_idefics(repository / "snapshots" / SECOND, seed=1)
    (repository / "refs/main").write_text(SECOND)

    for _ in range(2):  # the record outlives a resumption
        shutil.rmtree(run / "checkpoints/step-00000008")
        assert run_here(*words, "--resume") == 0
    assert_same_run(run, uninterrupted)
    assert json.loads((run / "adapter/adapter_config.json").read_text())["revision"] == FIRST
    assert run_here(*words, "--resume", "--set", "model.revision=main") == 2
    assert "its content has changed" in capsys.readouterr().err

    assert run_here("evaluate", run, "--max-new-tokens", 1) == 0
    loss = json.loads((run / "evaluation.json").read_text())["scores"]["loss"]["tuned"]
    assert loss == pytest.approx(column(run, "val_loss")[-1], rel=1e-4)
    assert run_here("export", run, "--output", tmp_path / "merged", "--trust-remote-code") == 0
    assert "are not those" not in capsys.readouterr().err
    card = (tmp_path / "merged/README.md").read_text()
    assert f"revision={FIRST!r}" in card and card.count("trust_remote_code=True") == 2

    code = re.search(r"```python\n(.*)```", (run / "adapter/README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("path/to/this/folder", str(run / "adapter")), names := {})
    first = AutoModelForImageTextToText.from_pretrained(NAME, revision=FIRST)
    assert names["model"].lm_head.weight.equal(first.lm_head.weight) and code.count("trust_remote_code=True") == 2


def test_another_chat_template_is_refused_on_resuming(flags, uninterrupted, tiny_model, tmp_path, capsys):
    run, model = shutil.copytree(uninterrupted, tmp_path / "run"), shutil.copytree(tiny_model, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("{{ bos_token }}", "{{ bos_token }}Be brief. "))
    assert run_here(*flags(run, "--resume", "--model", model)) == 2
    assert "The chat template was that of" in capsys.readouterr().err


def test_cached_shards_are_found_without_the_hub_and_missing_ones_are_not_called_absent(repository, tiny_model):
    snapshot, spec = repository / "snapshots" / FIRST, load_spec(ModelSettings(name=NAME))
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Check the connection"):
        signature.weights_signature(spec)
    AutoModelForImageTextToText.from_pretrained(tiny_model).save_pretrained(snapshot, max_shard_size="100KB")
    assert (snapshot / "model.safetensors.index.json").exists()
    assert signature.weights_signature(spec) == signature.weights_signature(
        load_spec(ModelSettings(name=str(snapshot)))
    )


def test_a_full_disk_is_named(repository, monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(weight_files, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"No space left on device\n.*HF_HOME"):
        signature.weights_signature(load_spec(ModelSettings(name=NAME)))


def test_a_gated_model_is_answered_with_its_page():
    with pytest.raises(UserError, match=f"Accept its licence at .*/{NAME}"), loading_errors(NAME):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)
