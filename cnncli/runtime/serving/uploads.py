"""From a request's body to the images in it, in memory and within the limits."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from .limits import Limits

FIELD = "file"

_HOW = f"Send an image as the body, or upload it as the multipart field `{FIELD}`."
_RULES = {"min_confidence", "threshold", "thresholds", "tta", "always_answer"}


class Upload(NamedTuple):
    name: str | None  # as the client gave it; it is only ever echoed
    content: bytes


def busy(reason: str) -> HTTPException:
    """The refusal of a request that may succeed later, for this `reason`."""
    return HTTPException(503, f"The server is busy: {reason}. Try again shortly.", {"Retry-After": "1"})


class Receiver:
    """Reads bodies, and counts the bytes that all requests in hand hold."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self._held = limits, 0

    @asynccontextmanager
    async def uploads(self, request: Request) -> AsyncIterator[list[Upload]]:
        """The images of a `request`. Their bytes count as held until the block ends."""
        size = 0

        async def chunks() -> AsyncGenerator[bytes, None]:
            nonlocal size
            async for chunk in request.stream():
                size += len(chunk)
                self._held += len(chunk)
                self._check(size, self._held)
                yield chunk

        # Only bytes that have arrived are held, or a few idle clients could claim all the room.
        declared = int(request.headers.get("content-length", 0))
        self._check(declared, self._held + declared)
        _refuse_rules(request.query_params)
        try:
            if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                yield await self._form_files(request, chunks())
            else:
                content = b"".join([chunk async for chunk in chunks()])
                if not content:
                    raise HTTPException(400, f"The body is empty. {_HOW}")
                yield [Upload(None, content)]
        finally:
            self._held -= size

    def _check(self, body: int, held: int) -> None:
        if body > self.limits.body_bytes:
            raise HTTPException(413, f"The body is past the limit of {self.limits.megabytes:g} MB.")
        if held > self.limits.held_bytes:
            raise busy(f"its requests hold the limit of {self.limits.held_bytes:,} bytes")

    async def _form_files(self, request: Request, chunks: AsyncGenerator[bytes, None]) -> list[Upload]:
        parser = _FormParser(request.headers, chunks, max_files=self.limits.waiting)
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise HTTPException(400, f"The form cannot be read. {error}") from None
        try:
            _refuse_rules(form)
            uploads = []
            for field, value in form.multi_items():
                if isinstance(value, UploadFile) != (field == FIELD):
                    raise HTTPException(
                        400, f"The field {field!r} {'is not' if field == FIELD else 'is'} a file. {_HOW}"
                    )
                if isinstance(value, UploadFile):
                    uploads.append(Upload(value.filename, value.file.read()))
        finally:
            await form.close()
        if not parser.has_ended:
            raise HTTPException(400, "The form is cut short: it lacks its closing boundary.")
        if not uploads:
            raise HTTPException(400, f"The form holds no file. {_HOW}")
        return uploads


class _FormParser(MultiPartParser):
    spool_max_size = sys.maxsize  # no image goes to a temporary file
    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True


def _refuse_rules(names: Iterable[str]) -> None:
    """A client that asks for other rules must not get the server's in silence."""
    for name in names:
        if name.replace("-", "_") in _RULES:
            raise HTTPException(400, f"A request cannot set {name}: the rules are set when the server starts.")
