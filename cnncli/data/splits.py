"""Splitting images so that classes keep their shares, and nothing that belongs together is parted."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np


def group_ids(*keys: Sequence[Hashable], links: Iterable[tuple[int, int]] = ()) -> np.ndarray:
    """A number for each row, shared by all rows that a chain of links or equal keys joins. Empty keys join nothing."""
    parent = list(range(len(keys[0])))

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = row = parent[parent[row]]
        return row

    for one, other in links:
        parent[root(one)] = root(other)
    for column in keys:
        first: dict[Hashable, int] = {}
        for row, key in enumerate(column):
            if key and (other := first.setdefault(key, row)) != row:
                parent[root(row)] = root(other)
    return np.array([root(row) for row in range(len(parent))], np.int64)


def hold_out(stratum: np.ndarray, group_id: np.ndarray, wanted: np.ndarray, seed: Iterable[int]) -> np.ndarray:
    """A mask of whole groups with about `wanted` images of each stratum. No stratum is taken entirely."""
    held = np.zeros(len(stratum), bool)
    left, missing = np.bincount(stratum, minlength=len(wanted)).tolist(), wanted.tolist()
    oversized = []

    def take(rows: list[int], counts: dict[int, int]) -> None:
        if all(left[kind] > count for kind, count in counts.items()):
            held[rows] = True
            for kind, count in counts.items():
                left[kind] -= count
                missing[kind] -= count

    for rows, counts in _shuffled_groups(stratum, group_id, seed):
        if sum(abs(missing[kind] - count) - abs(missing[kind]) for kind, count in counts.items()) < 0:
            take(rows, counts)
        elif len(rows) > 1:
            oversized.append((rows, counts))
    # Where every group is larger than the share, the smallest is better than none.
    for rows, counts in sorted(oversized, key=lambda pair: len(pair[0])):
        if any(missing[kind] == wanted[kind] > 0 for kind in counts):
            take(rows, counts)
    return held


def folds(stratum: np.ndarray, group_id: np.ndarray, count: int, seed: Iterable[int]) -> np.ndarray:
    """A fold number for each row. Each group goes to the fold that has the fewest of its strata."""
    fold = np.zeros(len(stratum), np.int64)
    filled, sizes = [[0] * (int(stratum.max()) + 1) for _ in range(count)], [0] * count
    for rows, counts in sorted(_shuffled_groups(stratum, group_id, seed), key=lambda pair: -len(pair[0])):
        loads = [(sum(filled[f][kind] * n for kind, n in counts.items()), sizes[f]) for f in range(count)]
        fold[rows] = best = loads.index(min(loads))
        sizes[best] += len(rows)
        for kind, n in counts.items():
            filled[best][kind] += n
    return fold


def _shuffled_groups(
    stratum: np.ndarray, group_id: np.ndarray, seed: Iterable[int]
) -> Iterable[tuple[list[int], dict[int, int]]]:
    """Each group's rows, and how many of each stratum it holds."""
    order = np.argsort(group_id, kind="stable")
    edges = [*np.flatnonzero(np.diff(group_id[order], prepend=-1)).tolist(), len(order)]
    kinds = stratum.tolist()
    for number in np.random.default_rng(list(seed)).permutation(len(edges) - 1).tolist():
        rows = order[edges[number] : edges[number + 1]].tolist()
        counts: dict[int, int] = {}
        for row in rows:
            counts[kinds[row]] = counts.get(kinds[row], 0) + 1
        yield rows, counts
