"""What the model makes of a session's images at one moment: its suggestions, its score, and the labels it disputes."""

from functools import cached_property

import numpy as np

from cnncli.data.origins import Origin, may_score
from cnncli.labelling.head import Head
from cnncli.labelling.ledger import Ledger
from cnncli.labelling.pool import Pool
from cnncli.labelling.records import Estimate
from cnncli.scoring.intervals import share_interval

BY_PEOPLE = (Origin.GIVEN, Origin.RANDOM, Origin.CHOSEN, Origin.RELATED)

_MOST_TO_FIT = 10_000
_FEWEST_TO_SCORE = 10
_FEWEST_TO_DISPUTE = 5  # examples of a class
_TIMES_LIKELIER = 4  # than the label, that the suggestion must be


class Opinion:
    """A head fitted to the labels that people gave in `ledger`, on the features that `pool` has so far."""

    def __init__(self, pool: Pool, ledger: Ledger) -> None:
        self._pool, self._ledger = pool, ledger
        self.embeddings, self._group_id, self._version = pool.space.embeddings, pool.group_id, ledger.version
        self._labelled = np.flatnonzero(ledger.having(*BY_PEOPLE) & self.embeddings.is_ready)
        rows = self._labelled[pool.is_training[self._labelled]]
        self._fitted = rows[_with_every_class(ledger.multi_hot[rows], _MOST_TO_FIT)]
        self.head = self._fit(self._fitted, ledger.multi_hot[self._fitted])

    @cached_property
    def chooser(self) -> Head:
        """The head that picks what to label. It learns "not usable" as one more class, so that it asks less about junk.

        It does not see the random share, unless that is most of the labels. Otherwise it would pick nothing near those
        images, each of them would lie in a gap once it is left out, and the estimate would be too low.
        """
        ledger, is_unusable = self._ledger, self._ledger.having(Origin.UNUSABLE)
        is_random = ledger.having(Origin.RANDOM)[self._fitted]
        rows = self._fitted[~is_random] if is_random.sum() < len(is_random) / 2 else self._fitted
        rows = np.concatenate([rows, np.flatnonzero(is_unusable & self.embeddings.is_ready)[:_MOST_TO_FIT]])
        return self._fit(rows, np.column_stack([ledger.multi_hot[rows], is_unusable[rows]]))

    def is_current(self) -> bool:
        return (
            self.embeddings is self._pool.space.embeddings
            and self._group_id is self._pool.group_id
            and self._version == self._ledger.version
        )

    def suggestions(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The multi-hot suggestions for `rows`, and the probability of each. No image's own label has a say."""
        if not self.head.can_suggest:
            return np.zeros((len(rows), len(self._ledger.classes)), bool), np.zeros(len(rows))
        scores = self._scores(rows)
        decisions = self.head.decisions(scores)
        return decisions, self.head.likelihood(scores, decisions)

    def confident(self, confidence: float) -> np.ndarray:
        """The unlabelled training images whose suggestion has at least this `confidence`, the least certain first."""
        rows = np.flatnonzero(self._ledger.unlabelled & self.embeddings.is_ready & self._pool.is_training)
        if self._ledger.having(Origin.UNUSABLE).any():  # the head would call junk whatever class is nearest
            rows = rows[~self.chooser.decisions(self.chooser.scores(self.embeddings.vectors)[rows])[:, -1]]
        confidences = self.suggestions(rows)[1]
        order = np.argsort(confidences, kind="stable")
        return rows[order[confidences[order] >= confidence]]

    @property
    def until_estimate(self) -> int:
        return max(0, _FEWEST_TO_SCORE - len(self._scored))

    @cached_property
    def estimate(self) -> Estimate | None:
        rows = self._scored
        if self.until_estimate or not self.head.can_suggest:
            return None
        hits = (self.suggestions(rows)[0] == self._ledger.multi_hot[rows]).all(axis=1)
        is_random = bool(self._ledger.having(Origin.RANDOM)[rows].all())
        return Estimate(float(hits.mean()), share_interval(hits, self._group_id[rows]), len(rows), is_random)

    @cached_property
    def disputed(self) -> np.ndarray:
        """The rows to look at again: related shots with different labels, side by side, then the likeliest mistakes."""
        rows = np.concatenate([self._conflicts, self._mistakes[~np.isin(self._mistakes, self._conflicts)]])
        return rows[~self._ledger.is_checked[rows]]

    def conflict(self, row: int) -> tuple[str, ...] | None:
        """The label of a shot related to `row`, if it differs from that image's."""
        multi_hot, shot_id = self._ledger.multi_hot, self._pool.shot_id
        others = self._conflicts[shot_id[self._conflicts] == shot_id[row]]
        others = others[(multi_hot[others] != multi_hot[row]).any(axis=1)]
        label = self._ledger.label(others[0]) if len(others) else None
        return label.classes if label else None

    @cached_property
    def _conflicts(self) -> np.ndarray:
        multi_hot, shot_id = self._ledger.multi_hot, self._pool.shot_id
        rows = np.flatnonzero(self._ledger.having(*BY_PEOPLE))
        rows = rows[np.argsort(shot_id[rows], kind="stable")]
        pairs = np.flatnonzero(np.diff(shot_id[rows]) == 0)
        differ = (multi_hot[rows[pairs]] != multi_hot[rows[pairs + 1]]).any(axis=1)
        return rows[np.isin(shot_id[rows], shot_id[rows[pairs[differ]]])]

    @cached_property
    def _mistakes(self) -> np.ndarray:
        if not self.head.can_suggest:
            return np.zeros(0, int)
        multi_hot = self._ledger.multi_hot
        # The model cannot know a class from a few examples, so it would dispute each of them.
        is_rare = multi_hot[self._fitted].sum(axis=0) < _FEWEST_TO_DISPUTE
        rows = self._labelled[~multi_hot[self._labelled][:, is_rare].any(axis=1)]
        scores = self._scores(rows)
        likelihood = self.head.likelihood
        odds = likelihood(scores, self.head.decisions(scores)) / likelihood(scores, multi_hot[rows]).clip(1e-30)
        suspect = np.flatnonzero(odds >= _TIMES_LIKELIER)
        return rows[suspect[np.argsort(-odds[suspect], kind="stable")]]

    @cached_property
    def _scored(self) -> np.ndarray:
        rows = self._labelled
        rows = rows[self._ledger.having(Origin.GIVEN, Origin.RANDOM)[rows]]
        is_random = self._ledger.having(Origin.RANDOM)[rows].tolist()
        rows = rows[may_score([Origin.RANDOM if each else Origin.GIVEN for each in is_random])]
        # An image that is not in a fold has an honest score only if none of its group was fitted.
        return rows[np.isin(rows, self._fitted) | ~np.isin(self._group_id[rows], self._group_id[self._fitted])]

    def _fit(self, rows: np.ndarray, multi_hot: np.ndarray) -> Head:
        return Head(self.embeddings.vectors[rows], multi_hot, self._group_id[rows], self._ledger.multi_label)

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        vectors = self.embeddings.vectors
        is_few = len(rows) < len(vectors) / 4  # else gathering them takes longer than scoring all
        scores = self.head.scores(vectors[rows]) if is_few else self.head.scores(vectors)[rows]
        is_fitted = np.isin(rows, self._fitted)
        scores[is_fitted] = self.head.out_of_fold[np.searchsorted(self._fitted, rows[is_fitted])]
        return scores


def _with_every_class(multi_hot: np.ndarray, most: int) -> np.ndarray:
    """A mask of at most `most` rows: the first ones, but for room kept for the first few of every class."""
    if len(multi_hot) <= most:
        return np.ones(len(multi_hot), bool)
    is_kept = np.zeros(len(multi_hot), bool)
    for column in multi_hot.T:
        is_kept[np.flatnonzero(column)[: most // (2 * multi_hot.shape[1]) + 1]] = True
    is_kept[np.flatnonzero(~is_kept)[: max(0, most - is_kept.sum())]] = True
    return is_kept
