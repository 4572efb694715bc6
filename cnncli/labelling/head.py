"""The model that learns while the user labels: ridge regression on embeddings, refitted in milliseconds."""

from functools import cached_property

import numpy as np

PENALTY = 0.3
_BIAS = 0.3  # the constant input that gives each class an offset
_FOLDS = 20
_SHARPNESSES = np.geomspace(2, 30, 16, dtype=np.float32)
_MOST_TO_CALIBRATE = 1000


class Head:
    """Fitted to `vectors` (images, width) and their `multi_hot` labels. Images with one `group_id` count as one."""

    def __init__(self, vectors: np.ndarray, multi_hot: np.ndarray, group_id: np.ndarray, multi_label: bool) -> None:
        self.multi_label, self.is_known = multi_label, multi_hot.any(axis=0)
        _, group, sizes = np.unique(group_id, return_inverse=True, return_counts=True)
        self._inputs, self._multi_hot, self._fold = with_bias(vectors), multi_hot, group % _FOLDS
        self._scale = (sizes[group, None] ** -0.5).astype(np.float32)
        gram, self._moment = self._sums(slice(None))
        self.precision = gram + PENALTY * np.eye(len(gram), dtype=np.float32)  # how firmly each direction is known
        self._weights = np.linalg.solve(self.precision, self._moment)

    @cached_property
    def out_of_fold(self) -> np.ndarray:
        """The scores of the fitted images, each from a head that saw nothing of its group."""
        scores = np.zeros(self._multi_hot.shape, np.float32)
        for fold in np.unique(self._fold):
            rows = self._fold == fold
            gram, moment = self._sums(rows)
            scores[rows] = self._inputs[rows] @ np.linalg.solve(self.precision - gram, self._moment - moment)
        return scores

    @property
    def can_suggest(self) -> bool:
        return self.is_known.sum() >= (1 if self.multi_label else 2)

    def scores(self, vectors: np.ndarray) -> np.ndarray:
        """For each of `vectors`, about 1 for its classes and 0 for the others."""
        return vectors @ self._weights[:-1] + _BIAS * self._weights[-1]

    def decisions(self, scores: np.ndarray) -> np.ndarray:
        """The classes that `scores` suggest, as a multi-hot array."""
        best = np.arange(scores.shape[1]) == np.where(self.is_known, scores, -np.inf).argmax(axis=1)[:, None]
        if not self.multi_label:
            return best
        return (scores > 0.5) | (best & self._multi_hot.any(axis=1).all())  # "none" only once some image has none

    def likelihood(self, scores: np.ndarray, multi_hot: np.ndarray) -> np.ndarray:
        """The probability, given `scores`, that each image's label is exactly the one in `multi_hot`."""
        return self._likelihood(scores, multi_hot, self._sharpness)

    def margins(self, scores: np.ndarray) -> np.ndarray:
        """How far each row of `scores` is from suggesting something else."""
        if not self.can_suggest:
            return np.zeros(len(scores), np.float32)
        if self.multi_label:
            return 2 * np.abs(scores[:, self.is_known] - 0.5).min(axis=1)
        best_two = np.partition(scores[:, self.is_known], -2, axis=1)[:, -2:]
        return best_two[:, 1] - best_two[:, 0]

    def _sums(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """These rows' part of the normal equations."""
        inputs = self._inputs[rows] * self._scale[rows]
        return inputs.T @ inputs, inputs.T @ (self._multi_hot[rows] * self._scale[rows])

    def _likelihood(self, scores: np.ndarray, multi_hot: np.ndarray, sharpness: float) -> np.ndarray:
        if self.multi_label:
            present = 0.5 + 0.5 * np.tanh(sharpness * (scores - 0.5))
            return np.where(multi_hot, present, 1 - present)[:, self.is_known].prod(axis=1)
        odds = np.exp(sharpness * (scores - scores.max(axis=1, keepdims=True))) * self.is_known
        return (odds * multi_hot).sum(axis=1) / odds.sum(axis=1).clip(1e-30)

    @cached_property
    def _sharpness(self) -> float:
        """The factor from scores to logits under which the out-of-fold scores are likeliest."""
        some = slice(None, None, 1 + len(self._multi_hot) // _MOST_TO_CALIBRATE)
        scores, truth, weights = self.out_of_fold[some], self._multi_hot[some], self._scale[some, 0] ** 2
        fits = np.array([np.log(self._likelihood(scores, truth, each) + 1e-3) @ weights for each in _SHARPNESSES])
        return _SHARPNESSES[np.argmax(fits - _SHARPNESSES / 2)]  # a few labels, all right, do not prove certainty


def with_bias(vectors: np.ndarray) -> np.ndarray:
    """The head's inputs for `vectors`."""
    return np.hstack([vectors, np.full((len(vectors), 1), _BIAS, np.float32)])
