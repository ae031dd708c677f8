"""Starts and stops the server."""

import asyncio
import ipaddress
import os
import re
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from vlm_finetune.config.run_flags import API_KEY_VARIABLE, LISTENING, SERVING, WEIGHTS
from vlm_finetune.runs.answerer import RunAnswerer, sampling_of
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.imports import require
from vlm_finetune.utils.isolation import isolated
from vlm_finetune.utils.terminal import heartbeat, say

if TYPE_CHECKING:
    from vlm_finetune.commands.serve.completions import Completions

GRACE_SECONDS = 8
"""The time that running requests get to finish when the server stops. Docker kills a container after 10 seconds."""
_LAST_SECONDS = 1
"""The time for sending the errors that tell the remaining clients of the stop."""
_EXIT_SECONDS = 9.5
"""The time after SIGTERM at which the process exits, even if a thread is stuck, such as the model in a long pass."""


class _Terminated(BaseException):
    """Raised in the main thread when SIGTERM arrives."""


class Server:
    """Serves a run through OpenAI's chat API, in the background, until `stop` or the end of a `with` block.

    Args:
        run: What `train` returned, a run folder, or the folder of an adapter or a model.
        verbose: Show the libraries' own logs and warnings.
        **flags: Any flag of the `serve` command, such as `api_key="..."`, or `port=0` for a free one.

    Raises:
        UserError: An argument is wrong, the port is taken, or a `host` beyond loopback has no `api_key`.
    """

    url: str
    """The address of the page for trying the model. OpenAI's clients take `url + "/v1"`."""

    def __init__(self, run: str | PathLike[str], *, verbose: bool = False, **flags: Any) -> None:
        with isolated(verbose), ExitStack() as stack:
            *_, uvicorn = (require(name, "serve", "serve") for name in ("pydantic", "starlette", "uvicorn"))
            from vlm_finetune.commands.serve.app import IDLE_SECONDS, ClosingProtocol, build_app
            from vlm_finetune.commands.serve.completions import Completions
            from vlm_finetune.commands.serve.models import Catalogue

            saved = SavedRun.open(run, flags, WEIGHTS + SERVING)
            options = {flag.keyword: saved.flags.get(flag.keyword, flag.default) for flag in LISTENING}
            # This setting is not taken from the run: trusting a dataset's URLs is not trusting a client's.
            saved.settings.data.fetch_urls = saved.flags.get("fetch_urls", False)
            key = _checked_key(options["api_key"])
            default_sampling = sampling_of(saved)
            models = Catalogue(RunAnswerer(saved), offers_base=not options["no_base"])
            # The port is taken before the weights are loaded, so that a mistake shows at once.
            listener = stack.enter_context(_bound(options["host"], options["port"], key))
            host, port = listener.getsockname()[:2]
            self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            models.start()
            completions = Completions(
                models, default_sampling, options["max_queue"], options["max_body_mb"], options["max_megapixels"]
            )
            stack.callback(completions.close)
            config = uvicorn.Config(
                build_app(completions, key, options["host"]),
                http=ClosingProtocol,
                log_config=None,
                lifespan="off",
                ws="none",
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=GRACE_SECONDS + _LAST_SECONDS,
            )
            self._server = uvicorn.Server(config)
            self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener, completions)], daemon=True)
            self._thread.start()
            stack.callback(self._thread.join)
            stack.callback(setattr, self._server, "should_exit", True)
            while not self._server.started:
                self._thread.join(0.01)
                if not self._thread.is_alive():
                    raise RunError(f"The server did not start on {self.url}.")
            self._stack = stack.pop_all()

    def stop(self) -> None:
        """Take no new request, give running requests a few seconds to finish, and return when all have ended."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _serve(self, listener: socket.socket, completions: "Completions") -> None:
        """Run uvicorn until it is told to stop. Then abandon the requests that do not finish in the grace period."""
        serving = asyncio.create_task(self._server.serve([listener]))
        while not (self._server.should_exit or serving.done()):
            await asyncio.wait([serving], timeout=0.1)
        await asyncio.wait([serving], timeout=GRACE_SECONDS)
        completions.abandon()
        await serving


def serve(run: str | PathLike[str], *, verbose: bool = False, **flags: Any) -> None:
    """Serve a run until SIGTERM, which makes this return, or Ctrl-C. The arguments are those of `Server`.

    If the server has not stopped 9.5 seconds after SIGTERM, the whole process ends, with status 0.
    """
    deadline = threading.Timer(_EXIT_SECONDS, _exit_now)

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        deadline.start()
        raise _Terminated

    with isolated(verbose), ExitStack() as stack, suppress(_Terminated):
        stack.callback(deadline.cancel)
        if threading.current_thread() is threading.main_thread():
            # This comes before the weights load, because a container's first process has no default handler.
            signal.signal(signal.SIGTERM, terminate)
        with Server(run, verbose=verbose, **flags) as server:
            heartbeat.stop()
            say(f"Serving {os.fspath(run)} at {server.url}/v1, with a page to try it at {server.url}/")
            while True:
                time.sleep(0.1)


def _exit_now() -> None:
    """End the process at once with status 0, without waiting for its threads."""
    try:
        sys.stdout.flush()
    finally:
        os._exit(0)


def _checked_key(given: str | None) -> str | None:
    """Return the API key from the flag or the environment, or None. Raise `UserError` if no header could carry it."""
    key = os.environ.get(API_KEY_VARIABLE) if given is None else given
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise UserError(f"--api-key or {API_KEY_VARIABLE} is empty, or has a space or a character outside ASCII.")
    return key


def _bound(host: str, port: int, key: str | None) -> socket.socket:
    """Return a socket that is bound to the address. Raise `UserError` if others could reach it and there is no key.

    The socket does not listen yet, so that a client is turned away and not kept waiting while the weights load.
    """
    with ExitStack() as stack:
        try:
            family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            if not key and not ipaddress.ip_address(address[0]).is_loopback:
                raise UserError(
                    f"With --host {host}, other machines could use the model, so the server needs a key. "
                    f"Set {API_KEY_VARIABLE} or pass --api-key. To serve this machine alone, leave out --host."
                )
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error
        stack.pop_all()
    return listener
