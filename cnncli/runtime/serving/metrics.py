"""What Prometheus scrapes."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..prediction import Prediction

_RECENT_IMAGES = 1000
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """One server's metrics, for a model with these `classes`. `waiting` gives the length of its queue."""

    def __init__(self, classes: Sequence[str], waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("cnn_requests", "Requests.", ["route", "status"], registry=registry)
        self._requests = cache(requests.labels)  # looking labels up costs more than counting
        self._seconds = Histogram(
            "cnn_request_duration_seconds", "The latency of answered predictions.", buckets=_SECONDS, registry=registry
        )
        images = Counter("cnn_images", "Images, by what became of them.", ["outcome"], registry=registry)
        self._images = {name: images.labels(name) for name in ("labelled", "unsure", "unfamiliar", "unreadable")}
        answers = Counter("cnn_answers", "Answers, by class.", ["label"], registry=registry)
        self._answers = {name: answers.labels(name) for name in classes}
        self._recent: deque[bool] = deque(maxlen=_RECENT_IMAGES)
        share = Gauge("cnn_unfamiliar_share", f"Of the last {_RECENT_IMAGES} readable images.", registry=registry)
        share.set_function(lambda: sum(self._recent) / max(1, len(self._recent)))
        Gauge("cnn_waiting_images", "Images that wait for a core.", registry=registry).set_function(waiting)

    def count_answer(self, answer: Prediction) -> None:
        if answer.error is not None:
            self._images["unreadable"].inc()
            return
        labels = answer.labels or ([] if answer.label is None else [answer.label])
        self._images["unfamiliar" if answer.unfamiliar else "labelled" if labels else "unsure"].inc()
        self._recent.append(answer.unfamiliar)
        for label in labels:
            self._answers[label].inc()

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        if (route, status) == ("/predict", 200):  # refusals are quick, and would hide a slow server
            self._seconds.observe(seconds)


class Counting:
    """ASGI middleware that counts requests. Paths that are not `routes` count as one, since clients can invent them."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self.app, self.metrics, self.routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope["path"] if scope["path"] in self.routes else "other"
                self.metrics.count_request(route, message["status"], time.perf_counter() - started)
            await send(message)

        await self.app(scope, receive, count_and_send)
