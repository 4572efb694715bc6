"""Decoding images, running an engine on them, and deciding."""

import logging
import os
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from .card import Card
from .decision import Decider, Prediction, Thresholds
from .engine import Engine
from .errors import UnreadableImage, UserError
from .parallel import batched, map_ahead
from .pixels import Source, load

_FLIP_AXES: dict[str, list[tuple[int, ...]]] = {
    "none": [()],
    "horizontal": [(), (2,)],
    "vertical": [(), (1,)],
    "both": [(), (1,), (2,), (1, 2)],
}

_Decoded = tuple[str | None, np.ndarray | str]  # a path, and its pixels or what is wrong with it

log = logging.getLogger("cnncli")


class Predictor:
    """A loaded model. `card` holds its classes and preprocessing."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @property
    def card(self) -> Card:
        return self.engine.card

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
        decider = Decider(self.card, min_confidence, thresholds)
        if batch_size is not None and batch_size < 1:
            raise UserError("The batch size must be at least 1.")
        if tta and self.card.flip == "none":
            log.warning("This model was trained without flips, so there are none to average over.")

        def run(batch: list[_Decoded]) -> tuple[list[_Decoded], Iterator[np.ndarray]]:
            readable = [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]
            return batch, iter(self.probabilities(np.stack(readable), tta) if readable else ())

        decoded = chain.from_iterable(map_ahead(self._decode, batched(self._each(images), 8)))
        for batch, rows in self.engine.map(run, batched(decoded, batch_size or self.engine.batch_size)):
            for path, pixels in batch:
                yield Prediction(path, error=pixels) if isinstance(pixels, str) else decider.answer(path, next(rows))

    def probabilities(self, pixels: np.ndarray, tta: bool = False) -> np.ndarray:
        """(batch, classes) for preprocessed uint8 pixels shaped (batch, height, width, channels)."""
        views = [np.flip(pixels, axes) for axes in _FLIP_AXES[self.card.flip if tta else "none"]]
        return np.mean([self.engine(np.ascontiguousarray(view)) for view in views], axis=0)

    def _each(self, images: Source | Iterable[Source]) -> Iterable[Source]:
        if isinstance(images, np.ndarray):
            return images if images.ndim == 4 else [images]
        return [images] if isinstance(images, str | bytes) or not isinstance(images, Iterable) else images

    def _decode(self, sources: list[Source]) -> list[_Decoded]:
        decoded: list[_Decoded] = []
        for source in sources:
            path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
            try:
                decoded.append((path, load(source, self.card.preprocessing).pixels))
            except UnreadableImage as error:
                decoded.append((path, str(error)))
        return decoded
