"""How many labels and keys `cnn label` saves, with the true labels played in.

    python scripts/benchmarks/labelling.py SUITE/eurosat SUITE/flowers SUITE/solar

Each folder has class folders in train/, which is the pool, and in test/, which only scores. Chosen and random labels
train the same head. The chosen ones include the random share that the page mixes in.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import show

from cnncli.config.data import Data
from cnncli.data.manifest import Sample
from cnncli.labelling.features import Describer
from cnncli.labelling.file import LabelFile
from cnncli.labelling.head import Head
from cnncli.labelling.ledger import Ledger
from cnncli.labelling.pool import Pool
from cnncli.labelling.records import Answer
from cnncli.labelling.session import Session

SEEDS, DRAWS = 5, 20  # draws of random labels for each seed
COLUMNS, SCREEN = 5, 20
BUDGETS = (20, 40, 80, 160)


def keys_for(cards, truth, classes):
    """On the keyboard alone: arrows to each wrong suggestion, its number, and Enter. A new class is typed out."""
    cards = sorted(
        cards, key=lambda card: (classes.index(card.suggestion[0]), -card.confidence) if card.suggestion else ()
    )
    keys, cursor, known = 1, 0, set(classes)
    for place, card in enumerate(cards):
        name = truth[card.id]
        if card.suggestion != (name,):
            keys += abs(place // COLUMNS - cursor // COLUMNS) + abs(place % COLUMNS - cursor % COLUMNS)
            keys += 1 if name in known else len(name) + 2
            cursor = place + 1
            known.add(name)
    return keys


def play(paths, views, names, test_views, test_names, seed):
    """For each budget: accuracy with chosen labels, with as many random ones, with twice as many, and more."""
    row_of = {path: row for row, path in enumerate(paths)}
    with tempfile.TemporaryDirectory() as folder:
        pool = Pool([Sample(path, is_labelled=False) for path in paths], lambda path: f"{seed} {row_of[path]}", Data())
        order = [row_of[path] for path in pool.paths]
        pool.space.add(np.arange(len(pool)), [view[order] for view in views])
        session = Session(pool, Ledger(LabelFile(Path(folder, "labels.csv")), pool.samples))
        names, test_vectors = names[order], pool.space.projection(test_views)
        truth, classes, rng = (
            dict(zip(pool.ids, names.tolist(), strict=True)),
            np.unique(names),
            np.random.default_rng(seed),
        )

        def accuracy(rows):
            head = Head(pool.space.embeddings.vectors[rows], names[rows, None] == classes, rows, multi_label=False)
            return np.mean(classes[head.decisions(head.scores(test_vectors)).argmax(axis=1)] == test_names)

        def at_random(count):
            return np.mean([accuracy(rng.permutation(len(pool))[:count]) for _ in range(DRAWS)])

        keys, results = 0, []
        for labels in range(SCREEN, BUDGETS[-1] + 1, SCREEN):
            cards = session.next(SCREEN).cards
            keys += keys_for(cards, truth, session.ledger.classes)
            session.answer([Answer(card.id, (session.ledger.add_class(truth[card.id]),)) for card in cards])
            if labels in BUDGETS:
                chosen, estimate = accuracy(np.flatnonzero(~session.ledger.unlabelled)), session.status().estimate
                shown = (
                    (estimate.accuracy, estimate.interval[0] <= chosen <= estimate.interval[1])
                    if estimate
                    else (np.nan,) * 2
                )
                results.append([chosen, at_random(labels), at_random(2 * labels), keys / labels, *shown])
        return results


def report(name, results):
    show(f"\n{name}")
    show("Labels", "Chosen (sd)", "Random", "Twice as many random", "Keys a label", "The page's estimate", "Covered")
    for labels, mean, spread in zip(BUDGETS, np.mean(results, axis=0), np.std(results, axis=0), strict=True):
        chosen, random, twice, _, estimate, covered = (f"{100 * share:.1f}" for share in mean)
        show(labels, f"{chosen} ({100 * spread[0]:.1f})", random, twice, f"{mean[3]:.2f}", estimate, covered)


def features(folder):
    paths = sorted(str(path) for path in folder.resolve().glob("*/*"))
    rows, views, _ = zip(*Describer(Data().preprocessing(64)).chunks(paths), strict=True)
    order = np.argsort(np.concatenate(rows))
    views = [np.concatenate(parts)[order] for parts in zip(*views, strict=True)]
    return paths, views, np.array([Path(path).parent.name for path in paths])


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        train, test = features(folder / "train"), features(folder / "test")
        report(folder.name, [play(*train, *test[1:], seed) for seed in range(SEEDS)])
