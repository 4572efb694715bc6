"""Answering uploads on threads, several to a pass when several are waiting."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from starlette.requests import ClientDisconnect

from ..engine import OnnxEngine
from ..errors import CnnError, UnreadableImage
from ..formats import pixel_limit
from ..parallel import THREADS
from ..pixels import load
from ..prediction import Prediction
from ..predictor import Predictor
from ..task import Rules
from .limits import Limits
from .uploads import Upload, busy

_BATCH_BYTES = 1_000_000  # of files: past this, decoding is most of the work, and the first would wait for the last
_CHECK_CLIENT_SECONDS = 0.5


@dataclass(frozen=True)
class ServedModel:
    """A `predictor`, the `name` that clients see, and how it answers all of them."""

    predictor: Predictor
    name: str
    rules: Rules
    tta: bool = False

    def answers(self, names: Sequence[str | None], pixels: np.ndarray) -> list[Prediction]:
        return self.predictor.answers(names, pixels, self.rules, self.tta)


@dataclass
class _Request:
    future: asyncio.Future[list[Prediction]]
    count: int
    answers: dict[int, Prediction]


class _Job(NamedTuple):
    request: _Request
    position: int
    upload: Upload


class Batcher:
    """A thread for each core takes its share of what is waiting. None waits for more, so a lone image starts at once.

    Use it as a context manager, and call it from the event loop's thread.
    """

    def __init__(self, model: ServedModel, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self._jobs: deque[_Job] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        # Torch spreads one batch over the cores itself, and its settings are the whole process's.
        self._engine_turn = nullcontext() if isinstance(model.predictor.engine, OnnxEngine) else threading.Lock()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(THREADS)]

    def __enter__(self) -> "Batcher":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    def require_room(self, images: int = 1) -> None:
        """Refuse the request unless so many more `images` may wait."""
        if self.waiting + images > self.limits.waiting:
            raise busy(f"at most {self.limits.waiting:,} images may wait")

    async def answer(self, uploads: Sequence[Upload], has_left: Callable[[], Awaitable[bool]]) -> list[Prediction]:
        """An answer for each of the `uploads`, in order.

        If their client `has_left` meanwhile they are dropped, since a server that is behind has no time for them.
        """
        self.require_room(len(uploads))
        request = _Request(asyncio.get_running_loop().create_future(), len(uploads), {})
        with self._changed:
            self._jobs.extend(_Job(request, position, upload) for position, upload in enumerate(uploads))
            self._changed.notify(len(uploads))
        while not (await asyncio.wait([request.future], timeout=_CHECK_CLIENT_SECONDS))[0]:
            if await has_left():
                with self._changed:
                    self._jobs = deque(job for job in self._jobs if job.request is not request)
                raise ClientDisconnect
        return request.future.result()

    def _work(self) -> None:
        pixel_limit.set(self.limits.pixels)
        while not self._is_closed:
            self._run(self._take())  # in one line, so that an idle thread holds no image

    def _take(self) -> list[_Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            share = min(self.model.predictor.engine.batch_size, ceil(len(self._jobs) / len(self._threads)))
            jobs: list[_Job] = []
            size = 0
            while self._jobs and len(jobs) < share:
                size += len(self._jobs[0].upload.content)
                if jobs and size > _BATCH_BYTES:
                    break
                jobs.append(self._jobs.popleft())
            return jobs

    def _run(self, jobs: list[_Job]) -> None:
        if not jobs:
            return
        results: Sequence[Prediction | CnnError]
        try:
            results = self._answer([job.upload for job in jobs])
        except Exception as error:  # whatever it was, these clients must hear of it, and the thread must go on
            results = [CnnError(f"The model failed: {error}")] * len(jobs)
        with suppress(RuntimeError):  # the loop has closed, after a second Ctrl-C
            jobs[0].request.future.get_loop().call_soon_threadsafe(_deliver, jobs, results)

    def _answer(self, uploads: list[Upload]) -> list[Prediction]:
        answers: dict[int, Prediction] = {}
        pixels: dict[int, np.ndarray] = {}
        for row, (name, content) in enumerate(uploads):
            try:
                pixels[row] = load(content, self.model.predictor.card.preprocessing).pixels
            except UnreadableImage as error:
                answers[row] = Prediction(name, error=str(error))
        if pixels:
            names, batch = [uploads[row].name for row in pixels], np.stack(list(pixels.values()))
            with self._engine_turn:
                answers.update(zip(pixels, self.model.answers(names, batch), strict=True))
        return [answers[row] for row in range(len(uploads))]


def _deliver(jobs: list[_Job], results: Sequence[Prediction | CnnError]) -> None:
    for (request, position, _), result in zip(jobs, results, strict=True):
        if request.future.done():
            continue
        if isinstance(result, CnnError):
            request.future.set_exception(result)
            continue
        request.answers[position] = result
        if len(request.answers) == request.count:
            request.future.set_result([request.answers[row] for row in range(request.count)])
