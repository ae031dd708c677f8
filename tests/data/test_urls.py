import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.data import write_jsonl
from vlm_finetune import UserError


@pytest.fixture
def server(folder, monkeypatch):
    """On loopback. `server.rows(name)` is a dataset whose image is that path of it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    picture = (folder / "a.png").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            own.requests.append(self.path)
            name = self.path.rpartition("/")[2]
            self.send_response(404 if name == "missing" else 200)
            if name in ("short", "huge"):
                self.send_header("Content-Length", str(10**4 if name == "short" else 10**12))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(b"<html>" if name == "page" else picture)
                while name in ("endless", "slow"):
                    self.wfile.write(b"x" * (10**4 if name == "endless" else 1))
                    time.sleep(0.01 * (name == "slow"))

        def log_message(self, *_):
            pass

    own = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    address = f"http://127.0.0.1:{own.server_port}/{folder.parent.name}"
    own.requests = []
    own.rows = lambda name: write_jsonl(folder / "a.jsonl", [{"image": f"{address}/{name}", "question": "Q"}])
    threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
    yield own
    own.shutdown()
    own.server_close()


def test_a_url_is_fetched_only_when_allowed_and_only_once(server, read):
    with pytest.raises(UserError, match="--fetch-urls"):
        read(server.rows("é a.png"))
    assert not server.requests
    assert [read(server.rows("é a.png"), fetch_urls=True) for _ in range(2)] == [[["user: {a}Q"]]] * 2
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "404"),
        ("page", "no image"),
        ("short", "connection closed"),
        ("huge", "over the limit of 0.1 MB"),
        ("endless", "over the limit of 0.1 MB"),
        ("slow", "took over 0.2 s"),
    ],
)
def test_a_failed_download_is_a_bad_row_and_is_not_kept(name, message, server, read):
    for _ in range(2):
        with pytest.raises(UserError, match=rf"a\.jsonl:1: .*{message}"):
            read(server.rows(name), fetch_urls=True, url_megabytes=0.1, url_seconds=0.2 if name == "slow" else 30)
    assert len(server.requests) == 2
