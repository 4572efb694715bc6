"""Starting a server, and stopping it."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ..web.server import Server
from .app import serving_app
from .batcher import Batcher, ServedModel
from .connection import limited_connection
from .limits import Limits

_IDLE_SECONDS = 75  # longer than load balancers keep a connection, or they would send on one that is being closed

log = logging.getLogger("cnncli")


def run(server: Server, model: ServedModel, limits: Limits) -> None:
    """Have a `server` answer with a `model`, within `limits`.

    It ends on SIGTERM, Ctrl-C or `server.stop`, once it has finished the requests that it accepted.
    """
    # The first pass is slow, and a model that cannot run should fail now.
    model.answers([None], np.zeros((1, *model.predictor.card.preprocessing.shape), np.uint8))
    with _until_signal(), Batcher(model, limits) as batcher:
        app = serving_app(batcher, server.token)
        _announce(server, model.name)
        server.run(
            app,
            http=limited_connection(limits),
            timeout_keep_alive=_IDLE_SECONDS,
            lifespan="off",
            proxy_headers=False,
            log_level="error",  # clients' mistakes are theirs to hear of, and could fill a log
        )


def _announce(server: Server, name: str) -> None:
    if os.environ.get("CNN_TOKEN"):  # a lasting secret, which does not belong in a log
        log.info(f"Serving {name} at {server.url.partition('?')[0]} to those who have CNN_TOKEN.")
        return
    log.info(f"Serving {name} at {server.url}")
    if server.token:
        log.info("Programs send that token as `Authorization: Bearer TOKEN`. To choose your own, set CNN_TOKEN.")


@contextmanager
def _until_signal() -> Iterator[None]:
    """Once it has finished, uvicorn raises the signal that stopped it again. For a server, that is a normal end."""
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
