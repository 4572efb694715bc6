"""Deciding which pairs are related.

No fixed likeness can decide it: two unrelated digits or machine parts are more alike than a photo and its crop. So a
pair must agree far better than each of its images does with strangers, which are its 15th to 18th neighbours.

In a long burst or video those neighbours are related too. Such a series is first gathered against far strangers, and
then kept if it stands apart, as a whole, from the images nearest to it. Trousers among other clothes do not: they
shade into their surroundings.
"""

import numpy as np

from cnncli.data.related.alignment import Aligner
from cnncli.data.related.search import Search
from cnncli.data.related.thumbnails import in_chunks
from cnncli.data.splits import components, members

LINK = np.dtype([("rows", "i8", 2), ("agreement", "f4"), ("is_series", "?"), ("is_copy", "?")])

_NEAR, _FAR = range(2)
_NEAR_RANK, _FAR_SHARE = 14, 0.3  # how far down the list of all images, by nearness, the strangers are
_SAMPLE = 64
_SHORTEST_SERIES = 8
_LEAST_AGREEMENT, _LEAST_COARSE_AGREEMENT = 0.6, 0.6
_ROUNDS = 12
_MANY_IMAGES = 5000  # above this, each is compared with fewer others
_MOST_OVERALL, _MOST_AT_ONE_PIXEL = 0.12, 0.5  # between two copies' thumbnails, as shares of their contrast


def find_links(thumbnails: np.ndarray, wanted: int | None = None) -> np.ndarray:
    """Enough related pairs to connect each group, as LINK records.

    Args:
        thumbnails: uint8 (images, SIDE, SIDE), without identical ones.
        wanted: find only the relatives of this many rows, from the first.
    """
    if len(thumbnails) < 2 or wanted == 0:
        return np.zeros(0, LINK)
    linker = _Linker(thumbnails, wanted or len(thumbnails))
    links = linker.grown(linker.copies(), _NEAR)
    series = linker.grown(links, _FAR)[len(links) :]
    return np.concatenate([links, series[linker.stand_apart(series, links)]])


def _bar(usual: np.ndarray) -> np.ndarray:
    """What a pair must reach where strangers reach `usual`. Both are Fisher's z of a correlation."""
    return 0.5 + 1.15 * usual + 0.25 * usual**2


class _Linker:
    """Neighbours, strangers and agreements are worked out when they are first needed, and then remembered."""

    def __init__(self, thumbnails: np.ndarray, wanted: int) -> None:
        count = len(thumbnails)
        self._thumbnails, self._count, self._rows = thumbnails, count, np.arange(wanted)
        self._is_thorough = len(self._rows) <= _MANY_IMAGES
        self._search = Search(thumbnails)
        self._aligner = Aligner(thumbnails, self._search)
        self._sample = np.random.default_rng(0).permutation(count)[:_SAMPLE]
        self._neighbours = np.full((count, self._search.width), -1, np.int32)
        self._agreements = np.full((len(self._rows), self._search.width), np.nan, np.float32)
        self._usual = np.full((2, 2, count), np.nan, np.float32)  # by kind of stranger, and unaligned or aligned

    def copies(self) -> np.ndarray:
        """The links between pictures that differ only as resizing and compression make them."""
        nearest = self._nearest(self._rows)[:, : 8 if self._is_thorough else 2]
        pairs = self._distinct(*_pairs(self._rows, nearest).T)[0]
        apart = self._copy_distance(pairs)
        pairs, apart = pairs[np.isfinite(apart)], apart[np.isfinite(apart)]
        if self._count > 8:
            # Where many images are this alike, as sound parts under one camera are, they are no copies.
            for stranger in self._strangers(pairs[:, 0], _NEAR).T:
                apart[self._copy_distance(np.column_stack([pairs[:, 0], stranger])) <= 2 * apart] = np.inf
        links = np.zeros(np.isfinite(apart).sum(), LINK)
        links["rows"], links["agreement"], links["is_copy"] = pairs[np.isfinite(apart)], 1, True
        return links

    def grown(self, links: np.ndarray, kind: int) -> np.ndarray:
        """These links, and after them those that stand out against this kind of stranger."""
        neighbours = self._nearest(self._rows)
        untried, patience = np.ones(neighbours.shape, bool), np.full(len(neighbours), 4 if self._is_thorough else 1)
        # In each round an image tries its nearest neighbour outside its group so far, until it has failed too often.
        for _ in range(_ROUNDS):
            group_id, active = components(self._count, links["rows"]), np.flatnonzero(patience > 0)
            choices = untried[active] & (group_id[neighbours[active]] != group_id[active, None])
            active, choice = active[choices.any(axis=1)], choices[choices.any(axis=1)].argmax(axis=1)
            if not len(active):
                break
            untried[active, choice] = False
            tried = np.zeros(len(active), LINK)
            tried["rows"], tried["is_series"] = np.column_stack([active, neighbours[active, choice]]), kind == _FAR
            tried["agreement"] = self._agreement(active, choice)
            holds = self._stand_out(tried, kind)
            links = np.concatenate([links, tried[holds]])
            patience[active] -= ~holds
        return links

    def stand_apart(self, series: np.ndarray, links: np.ndarray) -> np.ndarray:
        """Which of a series' links are in a group whose images agree far better with each other than with outsiders."""
        group_id = components(self._count, np.concatenate([links, series])["rows"])
        groups = {int(rows[0]): rows for rows in members(group_id) if len(rows) >= _SHORTEST_SERIES}
        holds = np.zeros(len(series), bool)
        for own in members(group_id[series["rows"][:, 0]]):
            group = int(group_id[series["rows"][own[0], 0]])
            if group not in groups:
                continue
            rows = groups[group]
            outside = np.union1d(self._neighbours[rows], self._sample)
            outside = outside[(outside >= 0) & (group_id[outside] != group)]
            if len(outside):
                usual = self._agreement_at_the_edge(rows[:: -(-len(rows) // 256)], outside)
                holds[own] = _fisher(np.quantile(series["agreement"][own], 0.35)) > _bar(usual)
        return holds

    def _agreement_at_the_edge(self, rows: np.ndarray, outside: np.ndarray) -> np.ndarray:
        """Fisher's z between the few rows that are nearest to the outsiders, and those outsiders."""
        similarity = self._search.similarity(rows, outside)
        # The very nearest outsiders are passed over, since they may be frames that the series missed.
        ranked = np.argsort(-similarity)[:, :8][:, -4:]
        edge = np.argsort(-np.take_along_axis(similarity, ranked, 1).sum(axis=1))[:4]
        return _fisher(self._aligner.agreement(_pairs(rows[edge], outside[ranked[edge]]))).mean()

    def _stand_out(self, links: np.ndarray, kind: int) -> np.ndarray:
        holds = links["agreement"] > _LEAST_AGREEMENT
        for aligned in (False, True):  # the quick measure first, which spares most pairs the slow one
            usual = self._usual_agreement(links["rows"][holds], kind, aligned).max(axis=1)
            # Far strangers say less about what chance can reach, so the bar is higher.
            holds[holds] = _fisher(links["agreement"][holds]) > _bar(usual) + (0.2 + 1.5 * usual**2) * (kind == _FAR)
        return holds

    def _agreement(self, rows: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Between each row and its neighbour of that rank."""
        is_new = np.isnan(self._agreements[rows, ranks])
        new = rows[is_new], ranks[is_new]
        pairs, which = self._distinct(new[0], self._neighbours[new])
        self._agreements[new] = self._aligner.agreement(pairs, _LEAST_COARSE_AGREEMENT)[which]
        return self._agreements[rows, ranks]

    def _usual_agreement(self, rows: np.ndarray, kind: int, aligned: bool) -> np.ndarray:
        known = self._usual[kind, int(aligned)]
        if len(new := np.unique(rows[np.isnan(known[rows])])):
            strangers = self._strangers(new, kind)
            if aligned:
                strangers = strangers[:, : None if self._is_thorough else 2]
                found = self._aligner.agreement(_pairs(new, strangers))
                # Some may be relatives after all: of the far ones even most, in a video that is a third of the data.
                known[new] = (np.min if kind == _FAR else np.median)(_fisher(found).reshape(strangers.shape), axis=1)
            else:
                known[new] = np.sort(_fisher(self._aligner.agreement_in_place(new, strangers)))[:, -2:].mean(axis=1)
        return known[rows]

    def _nearest(self, rows: np.ndarray) -> np.ndarray:
        if len(new := np.unique(rows[self._neighbours[rows, 0] < 0])):
            self._neighbours[new] = self._search.nearest(new)
        return self._neighbours[rows]

    def _strangers(self, rows: np.ndarray, kind: int) -> np.ndarray:
        """For each row, a few that are like it and probably unrelated."""
        few = np.arange(min(4, (self._count + 1) // 3))
        if kind == _NEAR:
            return self._nearest(rows)[:, min(_NEAR_RANK, self._search.width - len(few)) + few]
        ranks = 1 + int(_FAR_SHARE * len(self._sample)) + few

        def ranked(part: slice) -> np.ndarray:
            return self._sample[np.argsort(-self._search.similarity(rows[part], self._sample))[:, ranks]]

        return in_chunks(ranked, len(rows), 256)

    def _copy_distance(self, pairs: np.ndarray) -> np.ndarray:
        """The root mean square difference of each pair, or infinity if it is too large for copies."""

        def measure(part: slice) -> np.ndarray:
            one, other = (self._thumbnails[side].reshape(len(side), -1).astype(np.float32) for side in pairs[part].T)
            gaps, contrast = np.abs(one - other), one.std(axis=1)
            overall = np.sqrt(np.vecdot(gaps, gaps) / gaps.shape[1])
            # Compression spreads its error, whereas two shots of one scene or two garments differ sharply somewhere.
            is_near = (overall < _MOST_OVERALL * contrast) & (gaps.max(axis=1) <= _MOST_AT_ONE_PIXEL * contrast)
            return np.where(is_near, overall, np.inf)

        return in_chunks(measure, len(pairs), 128)

    def _distinct(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The unordered pairs, each once, and which of them each given pair is."""
        keys = np.minimum(first, second).astype(np.int64) * self._count + np.maximum(first, second)
        keys, which = np.unique(keys, return_inverse=True)
        return np.column_stack(np.divmod(keys, self._count)), which


def _pairs(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each row with each of its row of `others`."""
    return np.column_stack([np.repeat(rows, others.shape[1]), others.ravel()])


def _fisher(correlation: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(correlation, 0, 0.9999))
