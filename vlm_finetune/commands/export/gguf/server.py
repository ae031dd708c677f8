"""Finds llama-server, and runs one on loopback for as long as it is needed."""

import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

from vlm_finetune.commands.export.gguf.converter import last_lines
from vlm_finetune.utils.errors import RunError, first_line

PROGRAM = "llama-server"
_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 1800
"""The time limit for loading and for each answer. A large model on a CPU takes minutes."""


def find_server(checkout: Path) -> str | None:
    """Return the llama-server to run, or None. The checkout's build comes first, since it matches the converter."""
    return shutil.which(PROGRAM, path=checkout / "build/bin") or (PROGRAM if shutil.which(PROGRAM) else None)


@dataclass(frozen=True)
class Command:
    """Represents a command line for llama-server, with the environment variables that it needs."""

    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in self.variables.items()), *self.words])

    def for_one_request(self, tokens: int) -> Self:
        """Return the command with a context for one request of about this many tokens, which saves memory."""
        context = tokens * 2 + 1024  # llama.cpp may give an image more tokens than transformers does
        return type(self)([*self.words, "--ctx-size", str(context), "--parallel", "1"], self.variables)

    def with_projector_on_blas(self) -> Self:
        """Return the command with the vision projector on BLAS, if BLAS is the server's only device.

        Without that, a portable CPU build encodes images with no vector instructions.
        """
        listing = subprocess.run([self.words[0], "--list-devices"], capture_output=True, text=True, errors="replace")
        devices = listing.stdout.partition("Available devices:")[2].strip().splitlines()
        if len(devices) != 1 or not devices[0].startswith("BLAS:"):
            return self
        return type(self)([*self.words, "--flash-attn", "off"], {**self.variables, "MTMD_BACKEND_DEVICE": "BLAS"})


@dataclass(frozen=True)
class Server:
    """Sends requests to a llama-server that `serving` has started."""

    port: int
    key: str

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send a request, with POST if it has a body, and return the JSON reply."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with closing(HTTPConnection(_HOST, self.port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            reply = connection.getresponse()
            content = reply.read()
        if reply.status != 200:
            raise HTTPException(f"{reply.status} from {path}: {content.decode(errors='replace')[:300]}")
        return json.loads(content)


@contextmanager
def serving(command: Command) -> Iterator[Server]:
    """Run llama-server on a free loopback port, with a random API key, for the length of the block."""
    with socket.create_server((_HOST, 0)) as free:
        server = Server(free.getsockname()[1], secrets.token_hex())
    # The LLAMA_ variables stand for flags, and are meant for the user's own server.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [*command.words, "--host", _HOST, "--port", str(server.port), "--no-warmup"],
            env=inherited | command.variables | {"LLAMA_API_KEY": server.key, "GGML_NO_BACKTRACE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            _await_loading(server, process)
            yield server
        except (OSError, HTTPException) as error:
            log.seek(0)
            raise RunError(
                f"{PROGRAM} could not run the export ({first_line(error)}), so nothing was written. "
                f"It may be older than the converter. It said:\n{last_lines(log.read())}"
            ) from error
        finally:
            process.kill()  # it ignores SIGTERM for as long as it is encoding an image
            process.wait()


def _await_loading(server: Server, process: subprocess.Popen[bytes]) -> None:
    """Wait until the server is ready. Raise `OSError` if it exits or takes too long."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, HTTPException):
            server.ask("/health")
            return
        time.sleep(0.1)
    raise OSError("it did not finish loading" if process.returncode is None else f"exit status {process.returncode}")
