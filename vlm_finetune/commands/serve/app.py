"""Defines the server's HTTP routes, checks who may use them, and closes stalled connections."""

import asyncio
import ipaddress
import re
import secrets
import time
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from vlm_finetune.commands.serve.completions import Completions
from vlm_finetune.commands.serve.replies import Refusal
from vlm_finetune.utils.html import script_hash

HEADER_SECONDS = 30
"""The time that a new connection has to send the headers of its first request."""
IDLE_SECONDS = 75
"""The time after which an unused connection is closed.

It is longer than clients and proxies keep a connection, so that none is closed just as a request is sent on it.
"""


def build_app(completions: Completions, api_key: str | None, host: str) -> Starlette:
    """Return the ASGI application. `host` is the name or address that the server listens on."""
    images, page = completions.models.tuned.network.images, _page()
    about = {"object": "model", "created": int(time.time()), "owned_by": "vlm-finetune"}

    def listed() -> dict[str, dict[str, Any]]:
        return {name: details | about for name, details in completions.models.described().items()}

    async def home(_: Request) -> Response:
        return page

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "requests": len(completions.admitted), "images_encoded": images.encoded})

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(listed().values())})

    async def model(request: Request) -> Response:
        found = listed().get(request.path_params["name"])
        if found:
            return JSONResponse(found)
        return Refusal(404, f"The models are: {', '.join(listed())}.", "model_not_found", "model").response()

    api = [
        Route("/chat/completions", completions, methods=["POST"]),
        Route("/decisions", completions, methods=["POST"]),
        Route("/models", models),
        Route("/models/{name:path}", model),
    ]
    guarded = Mount("/v1", routes=api, middleware=[Middleware(_Guard, api_key=api_key)])
    return Starlette(
        routes=[Route("/", home), Route("/health", health), guarded],
        middleware=[] if api_key else [Middleware(_LocalNamesOnly, host=host)],
        exception_handlers=_UNKNOWN_ROUTES,
    )


class _LocalNamesOnly:
    """Refuses a request whose Host header names another machine.

    Without it, a web site could point its own name at 127.0.0.1 (DNS rebinding) and use a server that has no key.
    """

    def __init__(self, app: ASGIApp, host: str) -> None:
        self._app, self._names = app, {"localhost", host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not self._is_local(Headers(scope=scope).get("host", "")):
            message = "The Host header names another machine. Use localhost, or start the server with --api-key."
            app = Refusal(403, message).response()
        await app(scope, receive, send)

    def _is_local(self, header: str) -> bool:
        try:
            name = (urlsplit(f"//{header}").hostname or "").removesuffix(".")
            return name in self._names or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


class _Guard:
    """Checks the API key, and refuses requests that the pages of other web sites make."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._key.encode())):
            app = Refusal(401, "The API key is missing or wrong.", "invalid_api_key").response()
        elif scope["method"] == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            app = Refusal(403, "Pages of other sites may not use this server.").response()
        elif scope["method"] == "POST" and not _is_sent_as_json(headers):
            app = Refusal(415, "The body must be JSON. Send the header Content-Type: application/json.").response()
        await app(scope, receive, send)


def _is_sent_as_json(headers: Headers) -> bool:
    """Return True if a POST request says that it is JSON, or comes from a program that is not a browser.

    A page of another site can post any content type except JSON, or none at all. But browsers add an Origin header to
    each POST. So a request with neither header comes from a plain program, and is accepted.
    """
    if "content-type" not in headers:
        return "origin" not in headers
    return headers["content-type"].partition(";")[0].strip().lower() == "application/json"


async def _unknown_route(request: Request, error: Exception) -> Response:
    """Answer a request for a wrong path or method with an error that lists the right ones."""
    assert isinstance(error, HTTPException)
    routes = "POST /v1/chat/completions, POST /v1/decisions, GET /v1/models and GET /health"
    return Refusal(error.status_code, f"There is no {request.method} {request.url.path}. Use {routes}.").response()


_UNKNOWN_ROUTES: dict[Any, Any] = {HTTPException: _unknown_route}


def _page() -> Response:
    """Return the page for trying the model, with a policy that lets only the page's own script run."""
    text = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", text, re.DOTALL)
    digest = script_hash(script)
    allowed = f"script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
    return HTMLResponse(text, headers={"Content-Security-Policy": f"default-src 'none'; {allowed}"})


class ClosingProtocol(H11Protocol):
    """Extends uvicorn's HTTP protocol with timers that close connections that a client keeps open but does not use.

    uvicorn's own timer starts only after a reply, and a single byte stops it. To satisfy these timers, a client must
    send all the headers of a request.
    """

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart_timer(HEADER_SECONDS)

    def on_response_complete(self) -> None:
        self._restart_timer(IDLE_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._restart_timer(IDLE_SECONDS)  # a client that stops reading its stream must not keep its slot
        super().pause_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _restart_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._close_if_stalled)

    def _close_if_stalled(self) -> None:
        if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()
