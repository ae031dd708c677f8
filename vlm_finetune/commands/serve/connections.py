"""Closes connections that a client keeps open without using them."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 30
"""For a new connection to send the headers of its first request."""
IDLE_SECONDS = 75
"""Longer than clients and proxies keep a connection, or the server might close one just as a request is sent on it."""


class ClosingProtocol(H11Protocol):
    """uvicorn's own timer starts only after a reply, and a single byte stops it. These timers need a whole request."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._check_in(HEADER_SECONDS)

    def on_response_complete(self) -> None:
        self._check_in(IDLE_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._check_in(IDLE_SECONDS)  # a client that stops reading its stream must not keep its place
        super().pause_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _check_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._close_if_stalled)

    def _close_if_stalled(self) -> None:
        if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()
