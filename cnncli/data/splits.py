"""Splitting images so that classes keep their shares, and nothing that belongs together is parted."""

from collections.abc import Iterable

import numpy as np


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` rows, the first row that a chain of these `pairs` (pairs, 2) joins it to."""
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T.astype(np.int32))), (count, count))
    return first_rows(csgraph.connected_components(graph, directed=False)[1])


def first_rows(keys: np.ndarray) -> np.ndarray:
    """For each row, the first row with the same key. An empty text matches no other."""
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(keys == b"", np.arange(len(keys)), first[which]) if keys.dtype.kind == "S" else first[which]


def joined(*ids: np.ndarray, pairs: np.ndarray | None = None) -> np.ndarray:
    """For each row, the first row that a chain of equal `ids`, or of these `pairs`, joins it to."""
    rows = np.arange(len(ids[0]))
    equal = [np.column_stack([rows, first_rows(keys)]) for keys in ids]
    every = np.concatenate(equal if pairs is None else [*equal, pairs])
    return components(len(rows), every[every[:, 0] != every[:, 1]])


def members(ids: np.ndarray) -> list[np.ndarray]:
    """The rows that have each of the `ids`, in order."""
    order = np.argsort(ids, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ids[order])) + 1) if len(ids) else []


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
    # Each group takes the turn of its first row, so one link more or less leaves the other groups' order alone.
    turn = np.argsort(np.random.default_rng(list(seed)).permutation(len(order)))
    for number in np.argsort(turn[order[edges[:-1]]]).tolist():
        rows = order[edges[number] : edges[number + 1]].tolist()
        counts: dict[int, int] = {}
        for row in rows:
            counts[kinds[row]] = counts.get(kinds[row], 0) + 1
        yield rows, counts
