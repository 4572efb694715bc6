"""Decoding images, running an engine on them, and deciding."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from .card import Card
from .engine import PROBABILITIES, Engine, OnnxEngine, Outputs
from .errors import UnreadableImage, UserError
from .parallel import THREADS, batched, map_ahead
from .pixels import Source, each_image, load
from .prediction import Prediction
from .task import Thresholds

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
        min_confidence: float = 0.0,
        thresholds: Thresholds = None,
        tta: bool = False,
        batch_size: int | None = None,
    ) -> list[Prediction]:
        """One prediction for each image, in order. Raises `UnreadableImage` if one cannot be read.

        Args:
            images: One or many of: a path, a file's bytes, a Pillow image, or an array shaped
                (height, width) or (height, width, 3), in RGB order.
            min_confidence: Below this probability the label is None.
            thresholds: Class names to the probability from which each is the answer. For a multi-label
                model, one number sets them all.
            tta: Average over the flips that training used.
            batch_size: Images in one pass. It changes speed and memory, not answers.
        """
        predictions: list[Prediction] = []
        for prediction in self.stream(
            images, min_confidence=min_confidence, thresholds=thresholds, tta=tta, batch_size=batch_size
        ):
            if prediction.error is not None:
                raise UnreadableImage(f"{prediction.path or f'image {len(predictions)}'}: {prediction.error}")
            predictions.append(prediction)
        return predictions

    def stream(
        self,
        images: Source | Iterable[Source],
        *,
        min_confidence: float = 0.0,
        thresholds: Thresholds = None,
        tta: bool = False,
        batch_size: int | None = None,
    ) -> Iterator[Prediction]:
        """Like `predict`, but lazily and in flat memory. An unreadable image gives an answer with `error`."""
        task = self.card.task
        rules = task.rules(min_confidence, thresholds)
        if tta and self.card.flip == "none":
            log.warning("This model was trained without flips, so there are none to average over.")
        for path, row in self._rows(images, lambda pixels: self.outputs(pixels, tta), batch_size):
            yield Prediction(path, error=row) if isinstance(row, str) else task.answer(path, row[PROBABILITIES], rules)

    def outputs(self, pixels: np.ndarray, tta: bool = False) -> Outputs:
        """All that an answer needs, for uint8 `pixels` (batch, height, width, channels); with `tta`, over flips."""
        flips = _FLIP_AXES[self.card.flip if tta else "none"]
        views = [self.engine(np.ascontiguousarray(np.flip(pixels, axes)), [PROBABILITIES]) for axes in flips]
        return {name: np.mean([view[name] for view in views], axis=0) for name in views[0]}

    def outputs_of_all(self, batches: Iterable[np.ndarray], tta: bool = False) -> Outputs:
        """`outputs` for many `batches`, joined. With no batch, there is no output."""
        parts = list(self.engine.map(lambda pixels: self.outputs(pixels, tta), batches))
        return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}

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
            outputs = compute(np.stack(readable)) if readable else {}
            rows = ({name: values[row] for name, values in outputs.items()} for row in range(len(readable)))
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
