"""The routes of the labelling page. Each passes one call to the session."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Body, FastAPI, Query, Request, Response

from cnncli.data.origins import Origin
from cnncli.labelling.opening import train_command
from cnncli.labelling.opinion import BY_PEOPLE
from cnncli.labelling.records import Answer, Card, Saved, Screen, Status
from cnncli.labelling.session import Session
from cnncli.runtime.web.app import new_app
from cnncli.web.thumbnails import thumbnail_response

_Count = Annotated[int, Query(ge=1, le=200)]
_Text = Annotated[str, Body(embed=True)]
_Flag = Annotated[bool, Body(embed=True)]
_ORIGINS = {"people": BY_PEOPLE, "model": (Origin.MODEL,), "unusable": (Origin.UNUSABLE,)}


@dataclass(frozen=True)
class About:
    data: str
    file: str
    command: str | None  # None while there is nothing to train on


def labelling_app(session: Session, token: str | None = None) -> FastAPI:
    """The page and its routes for `session`. With a `token`, every request needs it."""
    app, lock = new_app("cnn label", Path(__file__).with_name("label"), token), threading.Lock()

    @contextmanager
    def turn() -> Iterator[None]:
        """One request at a time, and each sees the file as it is now."""
        with lock, session.ledger.editing():
            yield

    @app.get("/images/{image_id}")
    def image(request: Request, image_id: str, side: Annotated[int, Query(ge=32, le=2048)] = 320) -> Response:
        pool = session.pool
        return thumbnail_response(request, pool.paths[pool.row_of(image_id)], pool.look.thumbnail(side))

    @app.get("/api/about")
    def about() -> About:
        with turn():
            name = ", ".join(Path(path).name for path in session.pool.data.paths)
            return About(name, session.ledger.file.path.name, train_command(session))

    @app.get("/api/status")
    def status() -> Status:
        with turn():
            return session.status()

    @app.get("/api/groups")
    def groups(count: _Count, size: _Count) -> list[list[Card]]:
        with turn():
            return session.groups(count, size)

    @app.get("/api/next")
    def next_screen(count: _Count) -> Screen:
        with turn():
            return session.next(count)

    @app.get("/api/random")
    def random(count: _Count) -> Screen:
        with turn():
            return session.random(count)

    @app.get("/api/like")
    def like(image_id: str, count: _Count) -> Screen:
        with turn():
            return session.like(image_id, count)

    @app.get("/api/more")
    def more_of(name: str, count: _Count) -> Screen:
        with turn():
            return session.more_of(name, count)

    @app.get("/api/disputed")
    def disputed(count: _Count) -> Screen:
        with turn():
            return session.disputed(count)

    @app.get("/api/labelled")
    def labelled(
        kind: Literal["people", "model", "unusable"],
        count: _Count,
        start: Annotated[int, Query(ge=0)] = 0,
        name: str | None = None,
    ) -> Screen:
        with turn():
            return session.labelled(_ORIGINS[kind], name, start, count)

    @app.get("/api/confident")
    def confident(confidence: Annotated[float, Query(ge=0.5, le=1)], count: _Count) -> Screen:
        with turn():
            return session.confident(confidence, count)

    @app.post("/api/answers")
    def answer(answers: list[Answer], is_review: _Flag = False) -> Saved:
        with turn():
            return session.answer(answers, is_review)

    @app.post("/api/accept")
    def accept(confidence: Annotated[float, Body(embed=True, ge=0.5, le=1)]) -> Saved:
        with turn():
            return session.accept(confidence)

    @app.post("/api/withdraw")
    def withdraw() -> Saved:
        with turn():
            return session.withdraw()

    @app.post("/api/undo")
    def undo(step: _Text) -> Saved:
        with turn():
            return Saved(session.ledger.undo(step))

    @app.post("/api/allow-loss")
    def allow_loss() -> None:
        with turn():
            session.ledger.loss = None

    @app.post("/api/skip")
    def skip(ids: Annotated[list[str], Body(embed=True)]) -> None:
        with turn():
            session.skip(ids)

    @app.post("/api/bring-back")
    def bring_back(ids: Annotated[list[str] | None, Body(embed=True)] = None) -> None:
        with turn():
            session.bring_back(ids)

    @app.post("/api/classes/add")
    def add_class(name: _Text) -> str:
        with turn():
            return session.ledger.add_class(name)

    @app.post("/api/classes/rename")
    def rename_class(name: _Text, to: _Text) -> Saved:
        with turn():
            return Saved(session.ledger.rename_class(name, to))

    @app.post("/api/classes/remove")
    def remove_class(name: _Text) -> Saved:
        with turn():
            return Saved(session.ledger.remove_class(name))

    @app.post("/api/task")
    def allow_several(multi_label: _Flag) -> None:
        with turn():
            session.ledger.allow_several(multi_label)

    return app
