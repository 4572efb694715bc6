"""Working out a pool's features and related shots, at once or while the page is in use."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from cnncli.data.groups import find_groups
from cnncli.data.images import load_images
from cnncli.data.signatures import signatures_of
from cnncli.data.splits import joined
from cnncli.labelling.features import Describer
from cnncli.labelling.opinion import BY_PEOPLE
from cnncli.labelling.session import Session
from cnncli.runtime.errors import CnnError
from cnncli.support.progress import log

_LABELLED_FIRST = 1000
_MOST_SHOTS = 12  # a longer series, such as a video's frames, may well show several things
_SIDE = 64
_PATIENCE = 10  # seconds, at the end, for the features' thread to come out of torch


def fill(session: Session, device: str = "auto") -> None:
    """Give `session` its related shots, and all its features, computed on `device`."""
    _find_shots(session)
    _add_features(session, device)


@contextmanager
def filling(session: Session, device: str = "auto") -> Iterator[None]:
    """Like `fill`, but in the background, for as long as this lasts. A failure goes to the page, which works on."""
    stop = threading.Event()

    def run(work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not stop.is_set():
                session.pool.failure = str(error) or type(error).__name__
                log.warning(session.pool.failure)
                if not isinstance(error, CnnError | OSError):
                    raise

    shots = threading.Thread(target=run, args=[lambda: _find_shots(session)], daemon=True)
    features = threading.Thread(target=run, args=[lambda: _add_features(session, device, stop)], daemon=True)
    shots.start()
    features.start()
    try:
        yield
    finally:
        stop.set()
        features.join(_PATIENCE)


def _add_features(session: Session, device: str, stop: threading.Event | None = None) -> None:
    pool, is_late = session.pool, np.ones(len(session.pool), bool)
    is_late[np.flatnonzero(session.ledger.having(*BY_PEOPLE))[:_LABELLED_FIRST]] = False  # suggestions need them
    for chunk in Describer(pool.look, device, stop).chunks(pool.paths, np.argsort(is_late, kind="stable")):
        pool.is_unreadable[chunk.unreadable] = True
        pool.space.add(chunk.rows, chunk.views)


def _find_shots(session: Session) -> None:
    pool = session.pool
    found = find_groups(signatures_of(load_images(pool.paths, pool.look.squashed(_SIDE))))
    is_few = np.bincount(found.group_id)[found.group_id] <= _MOST_SHOTS
    pool.shot_id = np.where(is_few, found.group_id, len(pool) + found.copy_id)
    pool.group_id = joined(found.group_id, pool.group_id)
