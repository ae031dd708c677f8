"""A W&B server on loopback that lets a run start, log and finish, and keeps every request."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from tests.support.json_handler import JsonHandler


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        """The path and the body of each request."""

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            project = {"id": "project", "name": "tests", "entity": {"id": "entity", "name": "me"}}
            return {"upsertBucket": {"bucket": {"id": "run", "name": variables["name"], "project": project}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "me", "entity": "me", "flags": json.dumps({"code_saving_enabled": True})}}


class _Handler(JsonHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append((self.path, body))
        answer = {}
        if self.path == "/graphql":
            request = json.loads(body)
            answer["data"] = self.server.graphql(request["query"], request.get("variables"))
        self.send_json(200, answer)

    do_GET = do_POST = do_PUT = respond


@contextmanager
def online_wandb(monkeypatch):
    """Run the server, and point the client at it. Use it inside `offline_wandb`, which isolates the client."""
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
