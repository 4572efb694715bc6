"""Keeping other web sites, and strangers on the network, away from a local server."""

import ipaddress
import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",  # or another site could show our pictures
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    """Whether `host`, a name or an address without a port, can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def error_response(status: int, message: str) -> JSONResponse:
    """The form of every refusal: this HTTP `status`, and `message` as the body's `error`."""
    return JSONResponse({"error": message}, status)


class Guard:
    """ASGI middleware that refuses requests made by other sites, and those that lack the token.

    Without a `token` the Host header must name this machine, because any site can point its own name at 127.0.0.1.
    With one, any name will do. Programs send it as `Authorization: Bearer`. A browser brings it once as `/?token=`,
    and gets a cookie. The `public` paths need neither, since a load balancer's health check has neither.
    """

    def __init__(self, app: ASGIApp, token: str | None = None, public: Collection[str] = ()) -> None:
        self.app, self.token, self.public = app, token, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._own_answer(Request(scope)) if scope["type"] == "http" else None
        await (answer or self.app)(scope, receive, send_with_headers)

    def _own_answer(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        try:
            address = urlsplit(f"//{host}")
            name, cookie = address.hostname or "", f"cnn-token-{address.port}"  # browsers share cookies across ports
        except ValueError:
            return error_response(400, "The Host header is not a host name.")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            return error_response(403, "Requests from other sites are refused.")
        if request.scope["path"] in self.public:
            return None
        if self.token is None:
            return None if is_loopback(name) else error_response(403, "This server answers only as localhost.")
        if request.scope["path"] == "/" and self._is_token(request.query_params.get("token")):
            response = RedirectResponse("./", 303)  # which takes the token out of the address bar
            response.set_cookie(cookie, self.token, httponly=True, samesite="lax")
            return response
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        if self._is_token(bearer) or self._is_token(request.cookies.get(cookie)):
            return None
        refusal = error_response(401, "This server needs its token. Open the whole address that it printed.")
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal

    def _is_token(self, given: str | None) -> bool:
        return bool(given and self.token and secrets.compare_digest(given.encode(), self.token.encode()))
