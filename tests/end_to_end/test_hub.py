import json
import shlex
from pathlib import Path

import pytest

from tests.support.hub_server import TOKEN, signed_in_hub
from tests.support.runs import run_here


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with signed_in_hub(monkeypatch, tmp_path) as server:
        yield server


def assert_is_upload_of(files, result, others=()):
    """The files are the result's, except that an adapter does not name its local base model."""
    found = dict(files)
    expected = {path.name: path.read_bytes() for path in result.iterdir() if not path.name.startswith(".")}
    if config := expected.pop("adapter_config.json", None):
        assert json.loads(found.pop("adapter_config.json")) == json.loads(config) | {"base_model_name_or_path": None}
    assert found == expected | dict(others)


@pytest.mark.parametrize(("more", "private"), [([], True), (["--set", "hub.private=false"], False)])
def test_uploads_the_adapter_and_its_processor(hub, flags, tmp_path, capsys, more, private):
    assert run_here(*flags(tmp_path, "--max-steps", 1, "--push-to-hub", "tuned", *more)) == 0
    assert hub.private == {"me/tuned": private}
    assert_is_upload_of(hub.files["me/tuned"], tmp_path / "adapter")
    assert not list(tmp_path.glob("upload-*"))
    assert {"adapter_model.safetensors", "processor_config.json", "README.md"} <= hub.files["me/tuned"].keys()
    assert f"{hub.url}/me/tuned" in capsys.readouterr().out


def test_an_upload_replaces_a_result_of_the_other_kind_and_nothing_else(hub, flags, tiny_model, tmp_path):
    theirs = {"LICENSE": b"text", "first/adapter_model.safetensors": b"weights"}
    hub.files["me/tuned"] = theirs | {"model-00001-of-00002.safetensors": b"old", "model.safetensors.index.json": b"{}"}
    for number, (result, more) in enumerate([("adapter", []), ("model", ["--full"]), ("adapter", [])]):
        run = tmp_path / str(number)
        assert run_here(*flags(run, "--max-steps", 1, "--plain", "--push-to-hub", "tuned", *more)) == 0
        assert_is_upload_of(hub.files["me/tuned"], run / result, theirs)
        assert not any(str(tiny_model.parent).encode() in content for content in hub.files["me/tuned"].values())


def test_nothing_is_sent_unasked(hub, flags, tmp_path):
    assert run_here(*flags(tmp_path, "--max-steps", 1)) == 0
    assert hub.requests == []


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "tuned", "hf auth login"),
        ("hf_wrong", "tuned", "your token may write"),
        (TOKEN, "someone-else/theirs", "your token may write"),
        (TOKEN, "me/open", "is public"),
        (TOKEN, "a/b/c", "OWNER/NAME"),
    ],
)
def test_refused_before_training(hub, flags, tmp_path, monkeypatch, capsys, token, repo, message):
    hub.private |= {"someone-else/theirs": False, "me/open": False}
    monkeypatch.setenv("HF_TOKEN", token)
    assert run_here(*flags(tmp_path, "--push-to-hub", repo)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "metrics.jsonl").exists()


def test_failed_upload_keeps_the_result(hub, flags, tmp_path, capsys):
    hub.refuses_commits = True
    assert run_here(*flags(tmp_path, "--max-steps", 1, "--push-to-hub", "tuned")) == 1
    retry = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert retry[:3] + retry[4:6] == ["hf", "upload", "me/tuned", ".", "--delete=adapter_config.json"]
    assert_is_upload_of({path.name: path.read_bytes() for path in Path(retry[3]).iterdir()}, tmp_path / "adapter")
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    assert (tmp_path / "summary.json").exists()
