"""The server's routes, and who may use them."""

import base64
import hashlib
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

from vlm_finetune.commands.serve.completions import Completions
from vlm_finetune.commands.serve.replies import Refusal


def build_app(completions: Completions, api_key: str | None, host: str) -> Starlette:
    """`host` is the name or address that the server listens on."""
    images, page = completions.models.tuned.network.images, _page()
    about = {"object": "model", "created": int(time.time()), "owned_by": "vlm-finetune"}

    def listed() -> dict[str, dict[str, Any]]:
        return {name: own | about for name, own in completions.models.described().items()}

    async def home(_: Request) -> Response:
        return page

    async def health(_: Request) -> Response:
        figures = {"requests": len(completions.admitted), "images_encoded": images.encoded}
        return JSONResponse({"status": "ok", **figures})

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(listed().values())})

    async def model(request: Request) -> Response:
        if found := listed().get(request.path_params["name"]):
            return JSONResponse(found)
        return Refusal(404, f"The models are: {', '.join(listed())}.", "model_not_found", "model").response()

    api = [
        Route("/chat/completions", completions, methods=["POST"]),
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
    """Checks the Host header. Otherwise a web site could point its own name at loopback, and use the server."""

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
    """A page of another site can post any content type but JSON, or none at all.

    Browsers add an Origin to each POST. A request with neither header comes from a plain program, and is let through.
    """
    if "content-type" not in headers:
        return "origin" not in headers
    return headers["content-type"].partition(";")[0].strip().lower() == "application/json"


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
    return Refusal(error.status_code, f"There is no {request.method} {request.url.path}. Use {routes}.").response()


_UNKNOWN_ROUTES: dict[Any, Any] = {HTTPException: _unknown_route}


def _page() -> Response:
    text = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", text, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
    return HTMLResponse(text, headers={"Content-Security-Policy": f"default-src 'none'; {allowed}"})
