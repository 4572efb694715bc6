"""The FastAPI application that each server adds its routes to."""

import mimetypes
from collections.abc import Collection
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from ..errors import CnnError, UserError
from .guard import Guard, error_response

# Windows takes these types from its registry, where they are often wrong, and browsers then refuse the files.
mimetypes.add_type("text/javascript", ".js")
mimetypes.add_type("text/css", ".css")
mimetypes.add_type("image/svg+xml", ".svg")

_ALWAYS_CHECK = {"Cache-Control": "no-cache"}  # another version, or another command, may have had this port


class _Files(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_ALWAYS_CHECK)
        return response


def new_app(title: str, pages: Path, token: str | None, public: Collection[str] = ()) -> FastAPI:
    """A guarded application whose errors are JSON.

    `title` names it in OpenAPI. The folder `pages` is served as /static, and its index.html as /. The stylesheet is
    /shared/style.css. With a `token`, every request needs it, but those for the `public` paths.
    """
    app = FastAPI(title=title, docs_url=None, redoc_url=None)  # FastAPI's own docs pages load from another host
    app.add_middleware(Guard, token=token, public=public)
    app.mount("/shared", _Files(directory=Path(__file__).with_name("static")))
    app.mount("/static", _Files(directory=pages))
    for kind in (CnnError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _as_json)

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(pages / "index.html", headers=_ALWAYS_CHECK)

    return app


async def _as_json(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return error_response(422, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    return error_response(400 if isinstance(error, UserError) else 500, str(error))
