"""The limits that apply before a request is whole, which an ASGI application cannot see and uvicorn does not set."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..web.guard import error_response
from .limits import Limits

_HEAD_BYTES = 64_000


def limited_connection(limits: Limits) -> type[HttpToolsProtocol]:
    """The protocol class for uvicorn's `http` option, holding each client to these `limits`."""
    return type("Connection", (_Connection,), {"seconds": limits.seconds})


class _Connection(HttpToolsProtocol):
    """A clock runs whenever the server waits for the client: to send a request, or to read an answer."""

    seconds: float
    _sending: asyncio.TimerHandle | None = None
    _reading: asyncio.TimerHandle | None = None
    _head_bytes = 0
    _is_in_body = False
    _wants_keep_alive = True

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_clock()
        if self._reading:
            self._reading.cancel()

    def data_received(self, data: Any) -> None:
        self._start_clock()
        self._head_bytes += len(data)
        super().data_received(data)
        if not self._is_in_body and self._head_bytes > _HEAD_BYTES:
            self._refuse(431, f"The request's headers are past the limit of {_HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._start_clock()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        # Closing while the client still sends would reset the connection, and it would never see an early refusal.
        self._wants_keep_alive, self.cycle.keep_alive = self.cycle.keep_alive, True
        self.headers[:] = [pair for pair in self.headers if pair[0] != b"connection"]  # older uvicorns look here too
        self._is_in_body = True

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._stop_clock()
        self._is_in_body, self._head_bytes = False, 0
        self.cycle.keep_alive &= self._wants_keep_alive
        if self.cycle.response_complete:  # that was the rest of a refused body
            self._start_clock()
            if not self.cycle.keep_alive:
                self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading = self.loop.call_later(self.seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading:
            self._reading.cancel()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP.")

    def _start_clock(self) -> None:
        self._sending = self._sending or self.loop.call_later(self.seconds, self._time_out)

    def _stop_clock(self) -> None:
        if self._sending:
            self._sending.cancel()
            self._sending = None

    def _time_out(self) -> None:
        if self._head_bytes:
            self._refuse(408, f"The request did not arrive within the limit of {self.seconds:g} seconds.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Answer and close. If the client would take this for another request's answer, only close."""
        cycle = self.cycle
        is_its_turn = not cycle.response_started if self._is_in_body else cycle is None or cycle.response_complete
        if is_its_turn and not self.pipeline and not self.transport.is_closing():
            response = error_response(status, message)
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), b"connection: close"]
            self.transport.write(b"\r\n".join([*lines, *map(b": ".join, response.raw_headers), b"", response.body]))
        self.transport.close()
