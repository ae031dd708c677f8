import pytest
from huggingface_hub import constants

from tests.support.hub_server import TOKEN, running_hub
from tests.support.runs import run_here


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.mark.parametrize(("more", "private"), [([], True), (["--set", "hub.private=false"], False)])
def test_uploads_the_adapter_and_its_processor(hub, flags, tmp_path, capsys, more, private):
    assert run_here(*flags(tmp_path, "--max-steps", 1, "--push-to-hub", "tuned", *more)) == 0
    assert hub.private == {"me/tuned": private}
    assert hub.files["me/tuned"] == {path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()}
    assert {"adapter_model.safetensors", "processor_config.json", "README.md"} <= hub.files["me/tuned"].keys()
    assert f"{hub.url}/me/tuned" in capsys.readouterr().out


def test_an_upload_replaces_a_result_of_the_other_kind_and_nothing_else(hub, flags, tmp_path):
    theirs = {"LICENSE": b"text", "first/adapter_model.safetensors": b"weights"}
    hub.files["me/tuned"] = theirs | {"model-00001-of-00002.safetensors": b"old", "model.safetensors.index.json": b"{}"}
    for number, (result, more) in enumerate([("adapter", []), ("model", ["--full"]), ("adapter", [])]):
        run = tmp_path / str(number)
        assert run_here(*flags(run, "--max-steps", 1, "--plain", "--push-to-hub", "tuned", *more)) == 0
        assert hub.files["me/tuned"] == theirs | {path.name: path.read_bytes() for path in (run / result).iterdir()}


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
    assert f"hf upload me/tuned {tmp_path}/adapter . --delete=adapter_config.json" in capsys.readouterr().err
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    assert (tmp_path / "summary.json").exists()
