"""Labelling sessions on made-up features, so that they need no backbone."""

import csv
from pathlib import Path

import numpy as np
from helpers import picture, save

from cnncli.config.data import Data
from cnncli.data.manifest import Sample
from cnncli.labelling.opening import new_session
from cnncli.labelling.records import Answer

KINDS = ("cat", "dog", "fox")


def heap(count=90, kinds=KINDS, on_disk=False):
    """Unlabelled samples whose names end with their true class."""
    paths = [Path("photos", f"{n}_{kinds[n % len(kinds)]}.png").absolute() for n in range(count)]
    for number, path in enumerate(paths if on_disk else ()):
        save(picture(number % len(kinds), number), path)
    return [Sample(str(path), is_labelled=False) for path in paths]


def truth(name):
    return Path(name).stem.partition("_")[2]


def labelled(samples):
    return [sample._replace(labels=(truth(sample.path),), is_labelled=True) for sample in samples]


def features(paths, noise=0.5):
    """A blob for each true class. `cat+dog` lies at the sum of two."""

    def point(seed):
        return np.random.default_rng(list(seed.encode())).normal(size=24)

    rows = [sum(map(point, truth(path).split("+"))) + noise * point(Path(path).name) for path in paths]
    return np.array(rows, np.float32)


def session_on(samples, noise=0.5, is_ready=True, file="labels.csv"):
    session = new_session(samples, Path(file), Data(path=str(Path("photos").absolute())))
    if is_ready:
        make_ready(session, noise)
    return session


def make_ready(session, noise=0.5):
    session.pool.space.add(np.arange(len(session.pool)), [features(session.pool.paths, noise)])


def answer_truly(session, cards):
    answers = [
        Answer(card.id, tuple(map(session.ledger.add_class, truth(card.name).split("+"))), card.labels, card.related)
        for card in cards
    ]
    return session.answer(answers)


def play(session, screens, count=10):
    for _ in range(screens):
        answer_truly(session, session.next(count).cards)
    return session


def rows_of(file="labels.csv"):
    with open(file, encoding="utf-8", newline="") as lines:
        return {row["file"]: row for row in csv.DictReader(lines)}
