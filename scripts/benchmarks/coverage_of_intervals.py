"""How often the 95% intervals cover the truth, in seeded simulations with groups.

python scripts/benchmarks/coverage_of_intervals.py [TRIALS]
"""

import sys
from collections import Counter
from collections.abc import Callable
from itertools import product

import numpy as np

from cnncli.scoring.intervals import Figure, Grouping, Mean, allowing_for_folds, difference, share, share_interval
from cnncli.scoring.ranking import Ranking

SIZES: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "single": lambda rng, count: np.ones(count, int),
    "six": lambda rng, count: np.full(count, 6),
    "uneven": lambda rng, count: rng.geometric(0.15, count),
}
PRIORS = np.array([0.55, 0.3, 0.15])


def draw(rng: np.random.Generator, sizes: np.ndarray, skill: float, shared: float) -> dict[str, Figure]:
    """Two models' figures. `shared` of the noise is common to a group's images, as their label is."""
    group_id = np.repeat(np.arange(len(sizes)), sizes)
    labels, grouping = rng.choice(3, len(sizes), p=PRIORS)[group_id], Grouping(group_id)

    def noise() -> np.ndarray:
        own, common = rng.normal(size=(len(labels), 3)), rng.normal(size=(len(sizes), 3))[group_id]
        return np.sqrt(shared) * common + np.sqrt(1 - shared) * own

    truth = labels[:, None] == np.arange(3)
    logits = skill * truth + np.log(PRIORS) / 2 + noise()
    said, counts = logits.argmax(axis=1), truth.sum(axis=0)
    if not counts.all():
        return draw(rng, sizes, skill, shared)
    areas, precisions = Mean(), Mean()
    for column in range(3):
        ranking = Ranking(logits[:, column], truth[:, column], ~truth[:, column], grouping)
        areas.add(ranking.auc())
        precisions.add(ranking.average_precision())
    return {
        "accuracy": share(said == labels, grouping),
        "balanced": share(said == labels, grouping, 1 / counts[labels]),
        "sensitivity": share(said == 1, grouping, labels == 1),
        "specificity": share(said != 1, grouping, labels != 1),
        "class auc": ranking.auc(),
        "auc": areas.figure(grouping),
        "map": precisions.figure(grouping),
        "difference": share((logits + 0.7 * noise()).argmax(axis=1) == labels, grouping),
    }


def coverage(groups: int, sizes: str, skill: float, shared: float, trials: int) -> dict[str, float]:
    rng, covered = np.random.default_rng(0), Counter()
    truth = {name: figure.value for name, figure in draw(rng, np.ones(200_000, int), skill, shared).items()}
    truth["difference"] -= truth["accuracy"]
    for _ in range(trials):
        found = draw(rng, SIZES[sizes](rng, groups), skill, shared)
        for name, figure in found.items():
            low, high = (difference(found["accuracy"], figure) if name == "difference" else figure).interval
            covered[name] += low <= truth[name] <= high
    return {name: count / trials for name, count in covered.items()}


def coverage_out_of_fold(groups: int, skill: float, trials: int) -> tuple[float, float]:
    """How often the plain and the widened interval of a ridge head's leave-one-out score cover its true accuracy."""
    rng, spread, covered = np.random.default_rng(0), np.arange(1, 101) ** -0.5, np.zeros(2)
    for _ in range(trials):
        labels, direction = rng.choice([-1.0, 1.0], groups + 1000), rng.normal(size=100) / 10
        features = (rng.normal(size=(len(labels), 100)) + skill * labels[:, None] * direction) * spread
        own, known = features[:groups], labels[:groups]
        inverse = np.linalg.inv(own @ own.T + 3 * np.eye(groups))
        hits = (known - inverse @ known / inverse.diagonal()) * known > 0
        truth = np.mean(features[groups:] @ (own.T @ inverse @ known) * labels[groups:] > 0) if skill else 0.5
        plain = share_interval(hits, np.arange(groups))
        widened = allowing_for_folds(hits.mean(), plain, max(np.mean(known > 0), np.mean(known < 0)))
        covered += [low <= truth <= high for low, high in (plain, widened)]
    return covered[0] / trials, covered[1] / trials


if __name__ == "__main__":
    trials, rows = int(sys.argv[1]) if len(sys.argv) > 1 else 2000, []
    for groups, sizes, skill, shared in product((12, 40, 200), SIZES, (1.0, 2.8), (0.4, 0.95)):
        if sizes != "single" or shared < 0.5:
            rows.append(coverage(groups, sizes, skill, shared, trials))
            print(
                f"{groups:4} groups, {sizes:6}, skill {skill}, shared {shared:4}:",
                *(f"{v:.3f}" for v in rows[-1].values()),
            )
    for name in rows[0]:
        print(f"{name:12} least {min(row[name] for row in rows):.1%}, mean {np.mean([row[name] for row in rows]):.1%}")
    for groups, skill in product((30, 120), (0, 1, 2.5)):
        plain, widened = coverage_out_of_fold(groups, skill, trials)
        print(f"out of fold, {groups:3} groups, skill {skill}: {widened:.1%}; before widening {plain:.1%}")
