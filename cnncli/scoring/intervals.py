"""95% intervals that count groups, not images: ten shots of one tile say little more than one shot does.

Every figure here is close to a sum of one term for each image, its influence. Summing those by group gives a variance
that holds however the images of a group depend on each other. The variance is then turned into an effective number
of images for Wilson's interval, which stays honest near 0 and 1. Without groups that is exactly Wilson's interval.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

Interval = tuple[float, float]

_Z = 1.959963984540054


class Grouping:
    """Which images are in one group."""

    def __init__(self, group_id: np.ndarray) -> None:
        ids, self.index = np.unique(group_id, return_inverse=True)
        self.count = len(ids)
        self.is_trivial = self.count == len(group_id)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """A value for each image, summed by group. The order is the same in every call."""
        return values if self.is_trivial else np.bincount(self.index, values, self.count)

    def effective(self, weights: np.ndarray) -> float:
        """Kish's effective number of groups: fewer than their count where some weigh more than others."""
        return _effective(self.sums(weights.astype(float)))


@dataclass(frozen=True)
class Figure:
    """A value from 0 to 1, with what its interval needs."""

    value: float
    influence: np.ndarray  # what each group adds to the value's error
    groups: float  # the effective number of groups, which is all that can be counted on where the value is 0 or 1
    images: float = np.inf  # for a share, the effective number of images: groups never narrow its interval
    doubt: float = 1  # the weight of the imagined group below
    optimism: float = 0  # by how much the value tends to be too high in a sample of this size

    @property
    def interval(self) -> Interval:
        spread, variance = self.value * (1 - self.value), float(self.influence @ self.influence)
        if self.groups >= self.images * (1 - 1e-9):
            return _wilson(self.value, min(self.images, spread / variance) if variance > 1e-18 else self.images, _Z)
        # A few errors cannot show how errors cluster, so we add one imagined group that is all wrong.
        imagined = self.doubt / self.groups
        variance *= self.groups / max(1, self.groups - 1)
        count = min(self.images, (spread + imagined) / (variance + imagined / self.groups))
        low, high = _wilson(self.value, count, _Z + (_t_quantile(self.groups) - _Z) * (1 - count / self.images))
        return max(0.0, low - self.optimism), high


@dataclass(frozen=True)
class Difference:
    value: float
    interval: Interval

    @property
    def is_clear(self) -> bool:
        return self.interval[0] > 0 or self.interval[1] < 0


def share(hits: np.ndarray, grouping: Grouping, weights: np.ndarray | None = None) -> Figure:
    """The share of the images that are hits.

    Args:
        hits: a boolean for each image.
        grouping: the images' groups.
        weights: how much each image counts; a mask leaves images out. At least one must count.
    """
    weights = np.ones(len(hits)) if weights is None else weights.astype(float)
    value = min(1.0, float(weights @ hits / weights.sum()))
    influence = grouping.sums((hits - value) * weights) / weights.sum()
    return Figure(value, influence, grouping.effective(weights), _effective(weights))


def share_interval(hits: np.ndarray, group_id: np.ndarray) -> Interval:
    """The 95% interval for the share of `hits` (booleans), where images with equal `group_id` are related."""
    return share(hits, Grouping(group_id)).interval


class Mean:
    """The mean of several figures on the same images, which are added one at a time to spare memory."""

    def __init__(self) -> None:
        self._figures: list[Figure] = []
        self._influence: np.ndarray | float = 0.0

    def add(self, figure: Figure) -> None:
        self._influence = self._influence + figure.influence
        self._figures.append(replace(figure, influence=np.zeros(0)))

    def figure(self, grouping: Grouping) -> Figure | None:
        if not (count := len(self._figures)):
            return None
        value, rarity, optimism = np.mean([(f.value, 1 / f.groups, f.optimism) for f in self._figures], axis=0).tolist()
        influence, groups = np.asarray(self._influence) / count, min(count / rarity, grouping.count)
        return Figure(value, influence, groups, doubt=self._figures[0].doubt, optimism=optimism)


def allowing_for_folds(value: float, interval: Interval, baseline: float) -> Interval:
    """The `interval` around a cross-validated `value`, widened since the folds' answers are not independent.

    Two similar images that share a label by luck get each other right, so that luck counts twice. For labels that mean
    nothing, and score the `baseline`, this nearly doubles the variance; it fades as the model learns something real.
    """

    def moved(end: float) -> float:
        unlearnt = min(1.0, (1 - end) / max(1 - baseline, 1e-9))
        return min(1.0, max(0.0, value + (end - value) * sqrt(1 + unlearnt)))

    return moved(interval[0]), moved(interval[1])


def difference(before: Figure, after: Figure) -> Difference:
    """`after` less `before`, where both were measured on the same images. Pairing cancels what they share."""
    groups, gaps = min(before.groups, after.groups), after.influence - before.influence
    # Half an imagined group for each side keeps the interval open where the two never disagree (Agresti and Min).
    reach = _t_quantile(groups) * sqrt(float(gaps @ gaps) + 1 / groups**2)
    value = after.value - before.value
    return Difference(value, (max(-1.0, value - reach), min(1.0, value + reach)))


def sign_test(before: np.ndarray, after: np.ndarray, grouping: Grouping) -> float:
    """The two-sided p-value that as many groups gain hits as lose them. Without groups it is McNemar's exact test."""
    from scipy.special import bdtr

    gains = grouping.sums(after.astype(float) - before)
    better, worse = int((gains > 0).sum()), int((gains < 0).sum())
    return min(1.0, 2 * float(bdtr(min(better, worse), better + worse, 0.5))) if better + worse else 1.0


def _effective(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def _wilson(value: float, count: float, z: float) -> Interval:
    centre = (value + z * z / (2 * count)) / (1 + z * z / count)
    reach = z * sqrt(value * (1 - value) / count + (z / (2 * count)) ** 2) / (1 + z * z / count)
    return max(0.0, min(value, centre - reach)), min(1.0, max(value, centre + reach))


def _t_quantile(groups: float) -> float:
    """Student's 97.5% point, by a series that is within 2% from three groups up, and spares importing SciPy."""
    freedom = max(1.0, groups - 1)
    return _Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3 + 1.5895 / freedom**4
