"""Labelling images, on a local page or from another tool."""

import os
import sys
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cnncli.config.loading import Overrides, parse_overrides
from cnncli.data.origins import Origin
from cnncli.labelling.filling import fill, filling
from cnncli.labelling.opening import open_session, train_command
from cnncli.labelling.session import Session
from cnncli.runtime.errors import UserError
from cnncli.support.progress import log, reporting
from cnncli.support.text import counted
from cnncli.training.resolve import data_only

_USUAL_PORT = 8001

Sources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class ToLabel:
    path: str
    file: str  # the path as the label file writes it
    origin: Origin  # for its row there: drawn at random, or chosen


def label(
    data: Sources,
    *,
    labels: str | os.PathLike[str] = "labels.csv",
    overrides: Overrides = (),
    host: str = "127.0.0.1",
    port: int | None = None,
    browser: bool = True,
    device: str = "auto",
) -> Path:
    """Serve the labelling page until Ctrl-C, and return the label file's path.

    Args:
        data: A folder or table of images, labelled or not, or several.
        labels: The CSV file that the labels are read from and saved to.
        overrides: Settings for reading the data, such as `data.labels=none`.
        host: The address to listen on. On any but a loopback one, requests need the token in the printed address.
        port: By default 8001, or any free one if that is taken.
        browser: Whether to open the page, where there is a desktop.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    from cnncli.runtime.web.server import Server
    from cnncli.web.labelling import labelling_app

    with reporting():
        session = _open(data, labels, overrides)
        try:
            server = Server(host, _USUAL_PORT if port is None else port)
        except UserError:
            if port is not None:
                raise
            server = Server(host, 0)
        app = labelling_app(session, server.token)
        log.info(f"Label at {server.url}\nEach label is saved to {labels} at once. Ctrl-C stops.")
        if browser and _has_desktop():
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        with filling(session, device), suppress(KeyboardInterrupt):
            server.run(app, timeout_graceful_shutdown=5)
        if command := train_command(session):
            log.info(f"\nTo train on these labels: {command}")
        return session.ledger.file.path


def next_to_label(
    data: Sources,
    count: int,
    *,
    labels: str | os.PathLike[str] = "labels.csv",
    overrides: Overrides = (),
    device: str = "auto",
) -> list[ToLabel]:
    """The unlabelled images most worth labelling now, as the page would choose them. Nothing is written.

    Args:
        data: A folder or table of images, or several.
        count: How many. A second shot of one thing is given only when nothing else is left.
        labels: The CSV file with the labels so far, if there are any.
        overrides: Settings for reading the data, such as `data.labels=none`.
        device: auto, cpu, cuda, cuda:N or mps.
    """
    if count < 1:
        raise UserError(f"count must be at least 1, not {count}.")
    session = _open(data, labels, overrides)
    if not session.ledger.unlabelled.any():
        log.warning("Every image has a label. Without --next, the page shows the doubtful ones.")
        return []
    fill(session, device)
    pool, cards = session.pool, session.next(count).cards
    if unreadable := int(pool.is_unreadable.sum()):
        log.warning(f"{counted(unreadable, 'image')} could not be read; `cnn check` says why.")
    origins = {card.id: Origin.RANDOM if card.is_random else Origin.CHOSEN for card in cards}
    origins |= {shot: Origin.CHOSEN for card in cards for shot in card.related}
    paths = [pool.paths[pool.row_of(image_id)] for image_id in list(origins)[:count]]
    return list(map(ToLabel, paths, map(session.ledger.file.name_of, paths), origins.values()))


def _open(data: Sources, labels: str | os.PathLike[str], overrides: Overrides) -> Session:
    paths = [os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    setup = data_only("", {**parse_overrides(overrides), "data.path": paths})
    with setup.locating():
        return open_session(setup.config.data, Path(labels))


def _has_desktop() -> bool:
    """Without one, Python would start a text browser in the terminal."""
    return sys.platform in ("win32", "darwin") or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
