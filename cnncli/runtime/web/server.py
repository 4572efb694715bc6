"""Listening on a port, and running uvicorn there."""

import os
import secrets
import socket
from typing import Any
from urllib.parse import quote

import uvicorn
from starlette.types import ASGIApp

from ..errors import UserError
from .guard import is_loopback

LOOPBACK = "127.0.0.1"


def token_for(host: str) -> str | None:
    """The token of a server on `host`: CNN_TOKEN if that is set, else none on loopback and a new one elsewhere."""
    return os.environ.get("CNN_TOKEN") or (None if is_loopback(host) else secrets.token_urlsafe(18))


class Server:
    """Takes `port` on `host` at once, so that its address can be printed before it runs. Port 0 is any free one."""

    def __init__(self, host: str = LOOPBACK, port: int = 0) -> None:
        self.host, self.token = host, token_for(host)
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(f"Cannot listen on {host}, port {port}: {reason}. Try another --port or --host.") from None
        # Connections inherit this. Without it, an answer sent in two parts waits 40 ms for an acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        self._running: uvicorn.Server | None = None

    @property
    def url(self) -> str:
        """The address to open in a browser, with the token if there is one."""
        name = socket.gethostname() if self.host in ("", "0.0.0.0", "::") else self.host
        query = f"?token={quote(self.token)}" if self.token else ""
        return f"http://{f'[{name}]' if ':' in name else name}:{self.port}/{query}"

    def run(self, app: ASGIApp, **options: Any) -> None:
        """Serve `app` until a signal or `stop`, and finish the requests in hand. `options` go to `uvicorn.Config`."""
        quiet: dict[str, Any] = {"log_level": "warning", "access_log": False, "server_header": False}
        self._running = uvicorn.Server(uvicorn.Config(app, ws="none", **(quiet | options)))
        with self._socket:
            self._running.run([self._socket])

    def stop(self) -> None:
        """End `run`, from another thread."""
        if self._running:
            self._running.should_exit = True
