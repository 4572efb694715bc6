"""A labelling session: the screens to show next, and what a person's answers do."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from cnncli.data.origins import Origin
from cnncli.labelling import choice
from cnncli.labelling.file import UNUSABLE, Label
from cnncli.labelling.ledger import Ledger
from cnncli.labelling.opinion import BY_PEOPLE, Opinion
from cnncli.labelling.pool import Pool
from cnncli.labelling.records import Answer, Card, ClassCount, Saved, Screen, Status
from cnncli.runtime.errors import UserError

RANDOM_SHARE = 0.2
_MOST_CANDIDATES = 20_000


class Session:
    """Joins the images in `pool` to their labels in `ledger`. One thread at a time may use it, in `ledger.editing`."""

    def __init__(self, pool: Pool, ledger: Ledger) -> None:
        self.pool, self.ledger = pool, ledger
        self._is_skipped = np.zeros(len(pool), bool)
        self._opinion: Opinion | None = None

    @property
    def opinion(self) -> Opinion:
        """The model, fitted to the labels and features as they are now."""
        if self._opinion is None or not self._opinion.is_current():
            self._opinion = Opinion(self.pool, self.ledger)
        return self._opinion

    def status(self) -> Status:
        """The counts and the score."""
        pool, ledger, opinion = self.pool, self.ledger, self.opinion
        by_people, by_model = ledger.having(*BY_PEOPLE), ledger.having(Origin.MODEL)
        counts = (ledger.multi_hot[mask].sum(axis=0).tolist() for mask in (by_people, by_model))
        return Status(
            images=len(pool),
            ready=int(opinion.embeddings.is_ready.sum()),
            unreadable=int(pool.is_unreadable.sum()),
            unlabelled=int((ledger.unlabelled & ~pool.is_unreadable).sum()),
            by_people=int(by_people.sum()),
            by_model=int(by_model.sum()),
            unusable=int(ledger.having(Origin.UNUSABLE).sum()),
            skipped=int((self._is_skipped & ledger.unlabelled).sum()),
            disputed=len(opinion.disputed),
            classes=[ClassCount(*each) for each in zip(ledger.classes, *counts, strict=True)],
            multi_label=ledger.multi_label,
            can_suggest=bool(opinion.head.can_suggest),
            estimate=opinion.estimate,
            until_estimate=opinion.until_estimate,
            failure=pool.failure,
            loss=ledger.loss,
        )

    def groups(self, count: int, size: int) -> list[list[Card]]:
        """Up to `count` groups of similar unlabelled images, each as its `size` most typical ones."""
        rows = self._candidates()
        found = choice.clusters(self.opinion.embeddings.vectors[rows], min(count, 1 + len(rows) // size), self._rng())
        return [self._cards(rows[members[:size]]) for members in found]

    def next(self, count: int) -> Screen:
        """The `count` images most worth labelling, of which a share is drawn at random."""
        is_open, shot_id = self._is_open(), self.pool.shot_id
        if not is_open.any():
            return Screen([], 0)
        # Rounded so that small screens too add up to the share. The first labels all go to finding the classes.
        labelled = int(self.ledger.having(Origin.RANDOM, Origin.CHOSEN, Origin.GIVEN).sum())
        share = int((labelled + count) * RANDOM_SHARE) - int(labelled * RANDOM_SHARE) if labelled else 0
        rows = self._candidates()
        rows = rows[~np.isin(shot_id[rows], shot_id[self._draw(share)])]
        vectors = self.opinion.embeddings.vectors[rows]
        if labelled:
            chosen = rows[choice.most_informative(self.opinion.chooser, vectors, count - share, self._rng())]
        else:
            chosen = rows[[members[0] for members in choice.clusters(vectors, count, self._rng())]]
        # While there are too few features to choose by, more are drawn.
        drawn = self._draw(count + share)
        is_spare = (np.arange(len(drawn)) < share) | (is_open[drawn] & ~np.isin(shot_id[drawn], shot_id[chosen]))
        drawn = drawn[is_spare][: count - len(chosen)]
        return Screen(self._cards(chosen) + self._cards(drawn, is_random=True), int(is_open.sum()))

    def random(self, count: int) -> Screen:
        """The next `count` images of the random share, whose labels narrow the score's interval."""
        return Screen(self._cards(self._draw(count), is_random=True), int((~self._is_passed()).sum()))

    def like(self, image_id: str, count: int) -> Screen:
        """The `count` unlabelled images most like the one called `image_id`."""
        embeddings, row = self.opinion.embeddings, self.pool.row_of(image_id)
        if not embeddings.is_ready[row]:
            raise UserError("The model has not looked at that image yet. Try again in a moment.")
        closeness = embeddings.vectors @ embeddings.vectors[row]
        return self._highest(closeness, self.pool.shot_id != self.pool.shot_id[row], count)

    def more_of(self, name: str, count: int) -> Screen:
        """The `count` unlabelled images likeliest to be of the class `name`."""
        scores = self.opinion.head.scores(self.opinion.embeddings.vectors)
        return self._highest(scores[:, self.ledger.column(name)], np.ones(len(self.pool), bool), count)

    def disputed(self, count: int) -> Screen:
        """The first `count` labels that are in conflict or likely to be wrong."""
        opinion = self.opinion
        rows = opinion.disputed[~self._is_skipped[opinion.disputed]]
        cards = zip(self._cards(rows[:count]), rows.tolist(), strict=False)
        return Screen([replace(card, conflict=opinion.conflict(row)) for card, row in cards], len(rows))

    def labelled(self, origins: Sequence[Origin], name: str | None, start: int, count: int) -> Screen:
        """`count` images from position `start` on, of those with these `origins`, and of the class `name` if given."""
        is_shown = self.ledger.having(*origins)
        rows = np.flatnonzero(
            is_shown if name is None else is_shown & self.ledger.multi_hot[:, self.ledger.column(name)]
        )
        return Screen(self._cards(rows[start : start + count]), len(rows))

    def confident(self, confidence: float, count: int) -> Screen:
        """The `count` least certain of the suggestions that `accept` would take at this `confidence`."""
        rows = self.opinion.confident(confidence)
        return Screen(self._cards(rows[:count]), len(rows))

    def answer(self, answers: Iterable[Answer], is_review: bool = False) -> Saved:
        """Save `answers`. With `is_review`, those labels are not disputed again."""
        ledger, changes, overruled = self.ledger, dict[int, Label | None](), []
        for answer in answers:
            row = self.pool.row_of(answer.id)
            old = ledger.label(row)
            if old and old.origin is not Origin.MODEL and not _is_one_of(old, answer.was, answer.labels):
                overruled.append(answer.id)
                continue
            new = UNUSABLE
            if answer.labels is not None:
                # A correction does not change how the image came to be labelled.
                is_kept = old is not None and old.origin in (Origin.GIVEN, Origin.RANDOM)
                origin = old.origin if old and is_kept else Origin.CHOSEN
                new = Label(tuple(dict.fromkeys(answer.labels)), origin, is_review)
            for other in map(self.pool.row_of, answer.related):
                its = ledger.label(other)
                if its is None or (its.origin in (Origin.RELATED, Origin.UNUSABLE) and _is_one_of(its, answer.was)):
                    changes[other] = new if new is UNUSABLE else Label(new.classes, Origin.RELATED)
            changes[row] = new
        return Saved(ledger.write(changes | self._newly_random(changes)), overruled)

    def accept(self, confidence: float) -> Saved:
        """Save, as the model's, its suggestions of at least this `confidence` for the unlabelled images."""
        rows = self.opinion.confident(confidence)
        labels = [Label(self._names(marks), Origin.MODEL) for marks in self.opinion.suggestions(rows)[0]]
        return Saved(self.ledger.write(dict(zip(rows.tolist(), labels, strict=True))))

    def withdraw(self) -> Saved:
        """Take away all the labels that are the model's."""
        return Saved(self.ledger.write(dict.fromkeys(np.flatnonzero(self.ledger.having(Origin.MODEL)).tolist())))

    def skip(self, image_ids: Iterable[str]) -> None:
        """Do not offer the images called `image_ids` again in this session."""
        self._is_skipped[[self.pool.row_of(name) for name in image_ids]] = True

    def bring_back(self, image_ids: Iterable[str] | None = None) -> None:
        """Offer these skipped images again, or all of them."""
        self._is_skipped[slice(None) if image_ids is None else [self.pool.row_of(name) for name in image_ids]] = False

    def _is_open(self) -> np.ndarray:
        return self.ledger.unlabelled & ~self._is_skipped & ~self.pool.is_unreadable

    def _is_passed(self) -> np.ndarray:
        """The images that the random draw need not offer."""
        return self.ledger.having(*BY_PEOPLE, Origin.UNUSABLE) | self._is_skipped | self.pool.is_unreadable

    def _draw(self, count: int) -> np.ndarray:
        """Images that the model has labelled are drawn too, or the random share would hold only hard cases."""
        return self._one_of_each_shot(np.flatnonzero(~self._is_passed()))[:count]

    def _newly_random(self, changes: dict[int, Label | None]) -> dict[int, Label | None]:
        """The random share is the start of the pool, as far as it has no gap, whichever screen labelled it.

        Drawing from the unlabelled images instead would flatter the score, since the hard ones have been taken out.
        """
        is_passed, is_chosen = self._is_passed(), self.ledger.having(Origin.CHOSEN)
        for row, label in changes.items():
            is_passed[row], is_chosen[row] = True, label is not None and label.origin is Origin.CHOSEN
        rows = np.flatnonzero(is_chosen & np.logical_and.accumulate(is_passed)).tolist()
        labels = {row: changes.get(row) or self.ledger.label(row) for row in rows}
        return {row: label._replace(origin=Origin.RANDOM) for row, label in labels.items() if label}

    def _candidates(self) -> np.ndarray:
        rows = self._one_of_each_shot(np.flatnonzero(self._is_open() & self.opinion.embeddings.is_ready))
        return rows if len(rows) <= _MOST_CANDIDATES else self._rng().choice(rows, _MOST_CANDIDATES, replace=False)

    def _one_of_each_shot(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.sort(np.unique(self.pool.shot_id[rows], return_index=True)[1])]

    def _highest(self, values: np.ndarray, is_allowed: np.ndarray, count: int) -> Screen:
        rows = np.flatnonzero(self._is_open() & self.opinion.embeddings.is_ready & is_allowed)
        best = self._one_of_each_shot(rows[np.argsort(-values[rows])[: 50 * count]])
        return Screen(self._cards(best[:count]), len(rows))

    def _rng(self) -> np.random.Generator:
        """The same labels give the same choice."""
        return np.random.default_rng(int(self.ledger.unlabelled.sum()))

    def _names(self, multi_hot: np.ndarray) -> tuple[str, ...]:
        return tuple(compress(self.ledger.classes, multi_hot.tolist()))

    def _cards(self, rows: np.ndarray, is_random: bool = False) -> list[Card]:
        pool, opinion, is_open = self.pool, self.opinion, self._is_open()
        decisions, confidences = opinion.suggestions(rows)
        cards = []
        for row, multi_hot, confidence in zip(rows.tolist(), decisions, confidences.tolist(), strict=True):
            label = self.ledger.label(row)
            has_suggestion = opinion.head.can_suggest and opinion.embeddings.is_ready[row]
            cards.append(
                Card(
                    id=pool.ids[row],
                    name=os.fsencode(self.ledger.file.name_of(pool.paths[row])).decode(errors="replace"),
                    labels=label.classes if label and label.origin is not Origin.UNUSABLE else None,
                    origin=label.origin if label else None,
                    suggestion=self._names(multi_hot) if has_suggestion else None,
                    confidence=confidence if has_suggestion else None,
                    related=[] if label else [pool.ids[other] for other in self._shots(row, multi_hot, is_open)],
                    is_random=is_random,
                )
            )
        return cards

    def _shots(self, row: int, suggestion: np.ndarray, is_open: np.ndarray) -> np.ndarray:
        """The shots that go with `row`. One for which the model suggests something else gets a card of its own."""
        rows = np.flatnonzero((self.pool.shot_id == self.pool.shot_id[row]) & is_open)
        rows = rows[rows != row]
        return rows[(self.opinion.suggestions(rows)[0] == suggestion).all(axis=1)] if len(rows) else rows


def _is_one_of(label: Label, *answers: tuple[str, ...] | None) -> bool:
    if label.origin is Origin.UNUSABLE:
        return None in answers
    return any(answer is not None and set(answer) == set(label.classes) for answer in answers)
