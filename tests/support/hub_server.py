"""A Hub on loopback, with just the routes that huggingface_hub uses to make a repository and commit to it."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from huggingface_hub import constants

from tests.support.json_handler import JsonHandler

TOKEN, USER = "hf_valid", "me"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs, self.requests = {}, {}, {}, []
        self.refuses_commits = False

    def answer(self, method, path, body):
        match method, path.strip("/").split("/"):
            case "POST", ["api", "repos", "create"]:
                wanted = json.loads(body)
                repo = f"{wanted['organization'] or USER}/{wanted['name']}"
                status = 409 if repo in self.private else 200 if repo.startswith(f"{USER}/") else 403
                if status == 200:
                    self.private[repo] = wanted.get("visibility") == "private"
                return status, {"url": f"{self.url}/{repo}"}
            case "GET", ["api", "models", owner, _, "auth-check", "write"]:
                return 200 if owner == USER else 403, {}
            case "GET", ["api", "models", owner, name] if f"{owner}/{name}" in self.private:
                return 200, {"id": f"{owner}/{name}", "private": self.private[f"{owner}/{name}"]}
            case "GET", ["api", "models", owner, name, "tree", "main"]:
                files = self.files.get(f"{owner}/{name}", {})
                return 200, [
                    {"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40} for path in files
                ]
            case "POST", ["api", "validate-yaml"]:
                return 200, {}
            case "POST", ["api", "models", _, _, "preupload", "main"]:
                modes = {file["path"]: file["path"].endswith(".safetensors") for file in json.loads(body)["files"]}
                files = [
                    {"path": p, "uploadMode": "lfs" if lfs else "regular", "shouldIgnore": False}
                    for p, lfs in modes.items()
                ]
                return 200, {"files": files}
            case "POST", [_, _, "info", "lfs", "objects", "batch"]:
                wanted = json.loads(body)["objects"]
                return 200, {
                    "objects": [o | {"actions": {"upload": {"href": f"{self.url}/blobs/{o['oid']}"}}} for o in wanted]
                }
            case "PUT", ["blobs", oid]:
                self.blobs[oid] = body
                return 200, {}
            case "POST", ["api", "models", owner, name, "commit", "main"]:
                return (
                    (403, {"error": "Storage quota exceeded"})
                    if self.refuses_commits
                    else self._commit(f"{owner}/{name}", body)
                )
        return 404, {"error": "Not found"}

    def _commit(self, repo, body):
        for line in map(json.loads, body.splitlines()):
            if line["key"] in ("file", "lfsFile"):
                file = line["value"]
                content = self.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                self.files.setdefault(repo, {})[file["path"]] = content
            elif line["key"] == "deletedFile":
                del self.files[repo][line["value"]["path"]]
        return 200, {"commitUrl": f"{self.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}


class _Handler(JsonHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        if self.command == "PUT" or self.headers.get("Authorization") == f"Bearer {TOKEN}":
            status, answer = self.server.answer(self.command, self.path.partition("?")[0], body)
        else:
            status, answer = 401, {"error": "Invalid credentials in Authorization header"}
        self.send_json(status, answer)

    do_GET = do_POST = do_PUT = respond


@contextmanager
def signed_in_hub(monkeypatch, folder):
    """Run the Hub, and point the client at it with a valid token."""
    with Hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
