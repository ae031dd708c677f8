"""Datasets on a Hub on loopback: only what is needed is downloaded, and it is then there offline."""

import hashlib
import json
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import unquote

import datasets
import pytest
from huggingface_hub import constants

from tests.support.json_handler import JsonHandler

COMMIT = "1" * 40


class DatasetHub(JsonHandler):
    def respond(self):
        files, path = self.server.files, unquote(self.path.partition("?")[0])
        body = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
        if "/resolve/" in path:
            return self.send_file(path.partition("/resolve/")[2].partition("/")[2])
        if "/tree/" in path:
            below = path.partition("/tree/")[2].partition("/")[2]
            entries = [entry for entry in entries if entry["path"].startswith(below)]
            folders = {entry["path"].rpartition("/")[0] for entry in entries} - {"", below}
            if "recursive=true" not in self.path.lower():
                entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == below]
            entries += [{"type": "directory", "path": name, "oid": COMMIT} for name in folders]
            return self.send_json(200, entries)
        if "/paths-info/" in path:
            return self.send_json(200, [entry for entry in entries if entry["path"] in body])
        return self.send_json(
            200, {"id": "me/rows", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        )

    def send_file(self, name):
        content = self.server.files.get(name)
        self.send_response(404 if content is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if content is None else {"ETag": hashlib.sha1(content).hexdigest()}
        for header, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content or b"")}).items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET" and content:
            self.server.downloaded.add(name)
            self.wfile.write(content)

    do_GET = do_POST = do_HEAD = respond


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as server:
        url, server.downloaded = f"http://127.0.0.1:{server.server_port}", set()
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_rows_bring_their_images_and_then_work_offline(hub, folder, read, monkeypatch):
    hub.files = {f"photos/{name}.png": (folder / f"{name}.png").read_bytes() for name in "ab"}
    for split, name in (("train", "a"), ("test", "b")):
        hub.files[f"{split}.jsonl"] = json.dumps(
            {"image": f"photos/{name}.png", "question": "Q", "answer": "007"}
        ).encode()
    assert read("me/rows") == [["user: {a}Q", "assistant: 007"]]
    assert hub.downloaded == {"train.jsonl", "photos/a.png"}
    go_offline(monkeypatch)
    assert read("me/rows", "train[:1]") == [["user: {a}Q", "assistant: 007"]]


def test_only_the_split_that_is_asked_for_is_downloaded(hub, tmp_path, read, monkeypatch):
    rows = datasets.Dataset.from_list([{"question": "Q", "label": 1}])
    rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "a.parquet")
    hub.files = {
        f"data/{split}-00000-of-00001.parquet": (tmp_path / "a.parquet").read_bytes() for split in ("train", "test")
    }
    assert read("me/table", "test") == [["user: Q", "assistant: yes"]]
    assert hub.downloaded == {"data/test-00000-of-00001.parquet"}
    go_offline(monkeypatch)
    assert read("me/table", "test") == [["user: Q", "assistant: yes"]]
