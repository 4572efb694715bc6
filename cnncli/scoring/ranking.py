"""Figures that judge how one class's probabilities rank the images, whatever the threshold."""

from typing import NamedTuple

import numpy as np

from cnncli.scoring.intervals import Figure, Grouping

_MOST_POINTS = 400
_DOUBT = 0.15  # a mistake moves the area only by the pairs that it puts out of order, which are few


class Roc(NamedTuple):
    """The corners of a ROC curve, from (0, 0) to (1, 1)."""

    false_positive_rate: list[float]
    true_positive_rate: list[float]


class Ranking:
    """The images in bins that alternate between two positives' probabilities and exactly at one.

    Only the positives are sorted, which keeps thousands of classes quick.

    Args:
        probability: of the class, for each image.
        positive: which images show it. At least one must.
        negative: which images are known not to.
        grouping: the images' groups.
    """

    def __init__(self, probability: np.ndarray, positive: np.ndarray, negative: np.ndarray, grouping: Grouping) -> None:
        self._positive, self._negative, self._grouping = positive, negative, grouping
        levels = np.unique(probability[positive])
        high = np.flatnonzero(probability >= levels[0])
        place = np.searchsorted(levels, probability[high], side="right")
        self._bin = np.zeros(len(probability), np.intp)
        self._bin[high] = 2 * place - (levels[place - 1] == probability[high])
        self._positives = np.bincount(self._bin[positive], minlength=2 * len(levels) + 1)
        self._negatives = np.bincount(self._bin[high[negative[high]]], minlength=2 * len(levels) + 1)
        self._negatives[0] = np.count_nonzero(negative) - self._negatives.sum()
        self._groups = grouping.effective(positive)

    def auc(self) -> Figure | None:
        """The area under the ROC curve, with DeLong's influences. None without negatives."""
        positives, negatives = self._positives.sum(), self._negatives.sum()
        if not negatives:
            return None
        beaten = (np.cumsum(self._negatives) - self._negatives / 2) / negatives
        beating = (_from_the_top(self._positives) - self._positives / 2) / positives
        value = min(1.0, float(self._positives @ beaten / positives))
        influence = self._by_group((beaten - value) / positives, (beating - value) / negatives)
        return Figure(value, influence, min(self._groups, self._grouping.effective(self._negative)), doubt=_DOUBT)

    def average_precision(self) -> Figure:
        positives, said = self._positives.sum(), _from_the_top(self._positives + self._negatives).clip(1)
        precision = _from_the_top(self._positives) / said
        value = min(1.0, float(self._positives @ precision / positives))
        # An image also moves the precision at every positive that is ranked below it.
        lowering, raising = (np.cumsum(self._positives * part / said) for part in (precision, 1 - precision))
        influence = self._by_group((precision - value + raising) / positives, -lowering / positives)
        # Each positive counts its own group among the hits above it, which flatters a class that has few.
        optimism = float(self._positives @ ((1 - precision) / said) / self._groups)
        return Figure(value, influence, self._groups, optimism=optimism)

    def roc(self) -> Roc:
        """The curve, thinned to a few hundred points."""
        rates = [np.append(0, np.cumsum(n[::-1]) / max(1, n.sum())) for n in (self._negatives, self._positives)]
        travelled = np.floor((rates[0] + rates[1]) * _MOST_POINTS / 2)
        kept = np.flatnonzero(np.diff(travelled, prepend=-1))
        return Roc(*(rate[kept].round(6).tolist() for rate in rates))

    def _by_group(self, of_positives: np.ndarray, of_negatives: np.ndarray) -> np.ndarray:
        influence = of_negatives.take(self._bin) * self._negative
        influence[self._positive] = of_positives[self._bin[self._positive]]
        return self._grouping.sums(influence)


def _from_the_top(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts[::-1])[::-1]
