"""Which images are most worth labelling."""

import numpy as np

from cnncli.labelling.head import PENALTY, Head, with_bias
from cnncli.labelling.space import unit_length

_MOST_TO_CLUSTER = 2000
_SHORTLIST = 800
_DOUBTFUL_MARGIN = 0.4  # doubt falls by a factor of e with each such step of the margin


def clusters(vectors: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Up to `count` groups of similar `vectors`, as positions: the largest group first, and its most typical first."""
    some = rng.permutation(len(vectors))[: max(_MOST_TO_CLUSTER, 2 * count)]
    if not (count := min(count, len(np.unique(vectors[some, :8].round(4), axis=0)))):
        return []
    from sklearn.cluster import KMeans

    found = KMeans(count, n_init=3 if count <= 100 else 1, random_state=int(rng.integers(2**31))).fit(vectors[some])
    groups = []
    for number, centre in enumerate(unit_length(found.cluster_centers_)):
        members = some[found.labels_ == number]
        groups.append(members[np.argsort(-vectors[members] @ centre, kind="stable")])
    return sorted(filter(len, groups), key=len, reverse=True)


def most_informative(head: Head, vectors: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of the `count` `vectors` whose labels would teach `head` the most, the best first.

    A label narrows the head's uncertainty about every image that resembles its own. Each pick is the doubtful image
    that narrows it most over all the doubtful ones. The next pick takes that as done, which keeps them varied.
    """
    doubt = np.exp(-head.margins(head.scores(vectors)) / _DOUBTFUL_MARGIN)
    # Priority sampling: a short list, in which each image stands for the doubt of those that were left off.
    priority = doubt / (1 - rng.random(len(doubt)))
    shortlist, rest = np.split(np.argsort(-priority), [max(_SHORTLIST, 2 * count)])
    doubt = doubt[shortlist]
    weights = np.maximum(doubt, priority[rest[0]] if len(rest) else 0).astype(np.float32)

    # The covariance between two images' scores is the dot product of their rows in `spread`.
    spread = with_bias(vectors[shortlist]) @ np.linalg.inv(np.linalg.cholesky(head.precision / PENALTY)).T
    shared = ((spread @ ((spread.T * weights) @ spread)) * spread).sum(axis=1)  # weighted sums of squared covariances
    picks: list[int] = []
    for _ in range(min(count, len(shortlist))):
        variances = np.einsum("ij,ij->i", spread, spread) + PENALTY
        gains = shared / variances * np.sqrt(doubt)
        gains[picks] = -np.inf
        picks.append(pick := int(gains.argmax()))
        # Its label takes the outer product of `explained` off the covariances.
        direction = spread[pick] / np.sqrt(variances[pick])
        explained = spread @ direction
        overlap = spread @ (spread.T @ (weights * explained))
        shared += explained**2 * (weights @ explained**2) - 2 * explained * overlap
        spread -= np.outer(explained, direction / (1 + np.sqrt(PENALTY / variances[pick])))
    return shortlist[picks]
