"""Decoding images, running an engine on them, and deciding."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from .card import Card
from .engine import EMBEDDINGS, PROBABILITIES, UNFAMILIAR, Engine, OnnxEngine, Outputs
from .errors import UnreadableImage, UserError
from .parallel import THREADS, batched, map_ahead
from .pixels import Source, each_image, load
from .prediction import Prediction
from .task import Rules, Thresholds

MOST_IMAGES_AHEAD, MOST_BYTES_AHEAD = 320, 64_000_000  # that a stream holds, however many cores there are

_FLIP_AXES: dict[str, list[tuple[int, ...]]] = {
    "none": [()],
    "horizontal": [(), (2,)],
    "vertical": [(), (1,)],
    "both": [(), (1,), (2,), (1, 2)],
}

_DECODED_TOGETHER = 8

log = logging.getLogger("cnncli")


class Predictor:
    """A model's `card` (its classes and preprocessing), and the `engine` that runs it."""

    card: Card
    engine: Engine

    def __init__(self, engine: OnnxEngine) -> None:
        self.engine, self.card = engine, engine.card

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    def predict(
        self,
        images: Source | Iterable[Source],
        *,
        min_confidence: float | None = None,
        thresholds: Thresholds = None,
        always_answer: bool | None = None,
        tta: bool = False,
        batch_size: int | None = None,
    ) -> list[Prediction]:
        """One prediction for each image, in order. Raises `UnreadableImage` if one cannot be read.

        Args:
            images: One or many of: a path, a file's bytes, a Pillow image, or an RGB or grey array or tensor.
            min_confidence: Below this probability the label is None.
            thresholds: Class names to the probability from which each is the answer. For a multi-label
                model, one number sets them all.
            always_answer: Give a label even to an unfamiliar image.
            tta: Average over the flips that training used.
            batch_size: Images in one pass. It changes speed and memory, not answers.

        A rule that is not given is the one stored in the model, if it was exported with one.
        """
        rules = {"min_confidence": min_confidence, "thresholds": thresholds, "always_answer": always_answer}
        return list(_raising(self.stream(images, **rules, tta=tta, batch_size=batch_size)))  # type: ignore[arg-type]

    def stream(
        self,
        images: Source | Iterable[Source],
        *,
        min_confidence: float | None = None,
        thresholds: Thresholds = None,
        always_answer: bool | None = None,
        tta: bool = False,
        batch_size: int | None = None,
        embed: bool = False,
    ) -> Iterator[Prediction]:
        """Like `predict`, but lazily and in flat memory. An unreadable image gives an answer with `error`.

        With `embed`, each answer holds its `embedding` too.
        """
        rules = self.rules(min_confidence, thresholds, always_answer)
        for path, row in self._rows(images, lambda pixels: self.outputs(pixels, tta, embed), batch_size):
            yield Prediction(path, error=row) if isinstance(row, str) else self._answer(path, row, rules)

    def embed(self, images: Source | Iterable[Source], *, batch_size: int | None = None) -> np.ndarray:
        """The vectors that enter the output layer, shaped (images, width). The arguments are as in `predict`."""
        return np.array(
            [answer.embedding for answer in _raising(self.stream(images, batch_size=batch_size, embed=True))]
        )

    def rules(
        self, min_confidence: float | None = None, thresholds: Thresholds = None, always_answer: bool | None = None
    ) -> Rules:
        """The checked rules, for `answers`. The arguments are as in `predict`."""
        stored = self.card.rules
        if not isinstance(thresholds, int | float):
            thresholds = {**stored.thresholds, **(thresholds or {})}
        rules = self.card.task.rules(stored.min_confidence if min_confidence is None else min_confidence, thresholds)
        return replace(rules, always_answer=stored.always_answer if always_answer is None else always_answer)

    def answers(
        self, paths: Sequence[str | None], pixels: np.ndarray, rules: Rules, tta: bool = False
    ) -> list[Prediction]:
        """The predictions for one batch of preprocessed `pixels`, whose images have these `paths`."""
        rows = _by_row(self.outputs(pixels, tta))
        return [self._answer(path, row, rules) for path, row in zip(paths, rows, strict=True)]

    def outputs(self, pixels: np.ndarray, tta: bool = False, embed: bool = False) -> Outputs:
        """All that an answer needs, for uint8 `pixels` (batch, height, width, channels); with `tta`, over flips."""
        engine = self._embedding_engine if embed else self.engine
        names = [name for name in engine.output_names if embed or name != EMBEDDINGS]
        views = [engine(np.ascontiguousarray(np.flip(pixels, axes)), names) for axes in (self._flips if tta else [()])]
        return views[0] | {PROBABILITIES: np.mean([view[PROBABILITIES] for view in views], axis=0)}

    def outputs_of_all(self, batches: Iterable[np.ndarray], tta: bool = False) -> Outputs:
        """`outputs` for many `batches`, joined. With no batch, there is no output."""
        parts = list(self.engine.map(lambda pixels: self.outputs(pixels, tta), batches))
        return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}

    def _answer(self, path: str | None, row: Outputs, rules: Rules) -> Prediction:
        task, probabilities = self.card.task, row[PROBABILITIES]
        is_withheld = row.get(UNFAMILIAR, False) and not rules.always_answer
        answer = task.withhold(path, probabilities) if is_withheld else task.answer(path, probabilities, rules)
        return replace(answer, embedding=row[EMBEDDINGS]) if EMBEDDINGS in row else answer

    @cached_property
    def _flips(self) -> list[tuple[int, ...]]:
        if self.card.flip == "none":
            log.warning("This model was trained without flips, so there are none to average over.")
        return _FLIP_AXES[self.card.flip]

    @cached_property
    def _embedding_engine(self) -> Engine:
        if EMBEDDINGS not in self.engine.output_names:
            raise UserError("This ONNX file gives no embeddings. Export the model again.")
        return self.engine

    def _rows(
        self, images: Source | Iterable[Source], compute: Callable[[np.ndarray], Outputs], batch_size: int | None
    ) -> Iterator[tuple[str | None, Outputs | str]]:
        """Each image's path, and its row of every output or what is wrong with it."""
        if batch_size is not None and batch_size < 1:
            raise UserError("The batch size must be at least 1.")
        # The engine and the decoders each get half of the room, which is spread over as many threads as it can feed.
        room = min(MOST_IMAGES_AHEAD, MOST_BYTES_AHEAD // int(np.prod(self.card.preprocessing.shape))) // 2
        batch_size = batch_size or max(1, min(self.engine.batch_size, room // (THREADS + 1)))
        chunk = max(1, min(_DECODED_TOGETHER, room // (THREADS + 1)))

        def run(batch: list[tuple[str | None, np.ndarray | str]]) -> list[tuple[str | None, Outputs | str]]:
            readable = [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]
            rows = _by_row(compute(np.stack(readable)) if readable else {})
            return [(path, pixels if isinstance(pixels, str) else next(rows)) for path, pixels in batch]

        decoded = map_ahead(self._decode, batched(each_image(images), chunk), ahead=min(2 * THREADS, room // chunk - 1))
        batches = batched(chain.from_iterable(decoded), batch_size)
        return chain.from_iterable(self.engine.map(run, batches, max(0, room // batch_size - 1)))

    def _decode(self, sources: list[Source]) -> list[tuple[str | None, np.ndarray | str]]:
        """Each image's path, and its pixels or what is wrong with it."""
        decoded: list[tuple[str | None, np.ndarray | str]] = []
        for source in sources:
            path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
            try:
                decoded.append((path, load(source, self.card.preprocessing).pixels))
            except UnreadableImage as error:
                decoded.append((path, str(error)))
        return decoded


def _by_row(outputs: Outputs) -> Iterator[Outputs]:
    return (dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True))


def _raising(answers: Iterable[Prediction]) -> Iterator[Prediction]:
    for number, answer in enumerate(answers):
        if answer.error is not None:
            raise UnreadableImage(f"{answer.path or f'image {number}'}: {answer.error}")
        yield answer
