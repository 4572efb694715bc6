"""Groups: images that must stay on one side of a split, because knowing one gives the others away."""

from collections import Counter
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from cnncli.data.cache import Shelf
from cnncli.data.related.linking import find_links
from cnncli.data.signatures import NO_SIGNATURES, are_among
from cnncli.data.splits import first_rows, joined
from cnncli.support.files import digest
from cnncli.support.progress import log
from cnncli.support.text import counted

_LINKER_VERSION = 3  # raise it when the same thumbnails would give other links
_WORTH_CACHING, _WORTH_A_WORD = 2000, 20_000  # images
_MOST_IN_TINT = 0.25  # between two copies, as a share of their contrast
_MOST_OF_A_CLASS, _PIECES = 0.75, 5
_LINKS_FOR_EACH_IMAGE = 0.25


class Exposure(IntEnum):
    """What a model, or one that it grew from, has seen of an image."""

    NEW = 0
    RELATED = 1  # another image of its group
    SEEN = 2  # the image itself


@dataclass(frozen=True)
class Groups:
    """Each array has a row for each image. Ids are only for comparing."""

    group_id: np.ndarray  # joins copies, related pictures, and the groups that the data names
    copy_id: np.ndarray  # joins only one picture's copies: identical, resized or saved again
    exposure: np.ndarray  # an Exposure
    is_cut: np.ndarray  # whether the image is in a series that was nearly all of a class, and so had to be cut

    @classmethod
    def none(cls, count: int) -> "Groups":
        """`count` new images that have nothing to do with each other."""
        return cls(np.arange(count), np.arange(count), np.zeros(count, int), np.zeros(count, bool))

    def take(self, rows: np.ndarray) -> "Groups":
        return Groups(*(column[rows] for column in vars(self).values()))

    def knowing(self, seen: np.ndarray) -> "Groups":
        """The same, for a model that has also seen the images in this mask."""
        exposure = np.isin(self.group_id, self.group_id[seen]) * Exposure.RELATED
        exposure[seen] = Exposure.SEEN
        return replace(self, exposure=np.maximum(self.exposure, exposure))

    def forgetting(self) -> "Groups":
        """The same, for answers from models that had seen nothing of each image's group."""
        return replace(self, exposure=np.zeros_like(self.exposure))

    def sentence(self) -> str | None:
        sizes = np.unique(self.group_id, return_counts=True)[1]
        if not len(sizes := sizes[sizes > 1]):
            return None
        return f"{sizes.sum():,} related images form {counted(len(sizes), 'group')}, the largest of {sizes.max():,}"


def find_groups(images: np.ndarray, known: np.ndarray = NO_SIGNATURES, strata: np.ndarray | None = None) -> Groups:
    """The groups among some images.

    Args:
        images: their signatures.
        known: the signatures of other images, which a model has seen.
        strata: the class of each image that is to be split, and -1 for the rest. No group found from the pixels may
            swallow a class, since it could then be neither learnt nor scored.
    """
    count, every = len(images), np.concatenate([images, known]) if len(known) else images
    links = _links(every, count)
    is_copy = links["is_copy"] & _have_the_same_tint(every, links)
    copy_id = joined(every["hash"], every["fingerprint"], pairs=links["rows"][is_copy])
    named_id = joined(copy_id, every["group"])
    links = links[_are_well_supported(links, named_id)]
    group_id, is_cut = joined(named_id, pairs=links["rows"]), np.zeros(len(every), bool)
    if strata is not None:
        strata = np.pad(strata, (0, len(known)), constant_values=-1)
        crowded, swallowing = _swallowed(group_id, named_id, strata)
        if len(crowded):
            is_cut = swallowing & np.isin(strata, crowded)
            group_id = _cut(named_id, links[~(links["is_series"] & swallowing[links["rows"][:, 0]])], strata)
    groups = Groups(group_id, copy_id, np.zeros(len(every), int), is_cut)
    return groups.knowing(are_among(every, known)).take(np.arange(count))


def _links(every: np.ndarray, count: int) -> np.ndarray:
    """The links of the first `count` signatures, among themselves and with the rest."""
    is_first = first_rows(every["fingerprint"]) == np.arange(len(every))
    rows = np.flatnonzero(is_first & (np.ptp(every["thumbnail"], axis=(1, 2)) > 0))
    thumbnails, wanted = every["thumbnail"][rows], int((rows < count).sum())

    def find() -> np.ndarray:
        if wanted > _WORTH_A_WORD:
            log.info(f"Looking for related pictures among {wanted:,} images.")
        return find_links(thumbnails, wanted)

    entry = None
    if wanted > _WORTH_CACHING:  # the links are the index of an entry that has no rows to speak of
        shelf, key = Shelf(f"links {_LINKER_VERSION}", (), np.uint8), f"{digest(thumbnails.data)}{wanted}"
        entry = shelf.entry(key, 1, lambda: [np.zeros(1)], lambda: {"names": np.array([b""]), "links": find()})
    links = entry.index["links"] if entry else find()
    links["rows"] = rows[links["rows"]]
    return links


def _have_the_same_tint(every: np.ndarray, links: np.ndarray) -> np.ndarray:
    same, pairs = np.zeros(len(links), bool), links["rows"][links["is_copy"]]
    gaps = every["tint"][pairs[:, 0]].astype(np.float32) - every["tint"][pairs[:, 1]]
    contrast = every["thumbnail"][pairs[:, 0]].std(axis=(1, 2), dtype=np.float32)
    same[links["is_copy"]] = np.sqrt(np.square(gaps).mean(axis=(1, 2, 3))) <= _MOST_IN_TINT * contrast
    return same


def _are_well_supported(links: np.ndarray, named_id: np.ndarray) -> np.ndarray:
    """Among two patients' hundreds of scans a few look alike by chance, so joining large groups takes many links."""
    ends = np.sort(named_id[links["rows"]], axis=1)
    _, which, support = np.unique(ends[:, 0] * len(named_id) + ends[:, 1], return_inverse=True, return_counts=True)
    return support[which] >= _LINKS_FOR_EACH_IMAGE * np.bincount(named_id)[ends].min(axis=1)


def _swallowed(group_id: np.ndarray, named_id: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The strata that the pixels put nearly all in one group, and a mask of those groups' rows."""
    rows = np.flatnonzero(strata >= 0)

    def filling(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys, sizes = np.unique(strata[rows] * len(ids) + ids[rows], return_counts=True)
        return np.divmod(keys[sizes > _MOST_OF_A_CLASS * np.bincount(strata[rows])[keys // len(ids)]], len(ids))

    crowded, groups = filling(group_id)
    is_our_doing = ~np.isin(crowded, filling(named_id)[0])
    return crowded[is_our_doing], np.isin(group_id, groups[is_our_doing])


def _cut(named_id: np.ndarray, links: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Group ids from these links. A series that still swallows a stratum is cut at its weakest links."""
    crowded, swallowing = _swallowed(joined(named_id, pairs=links["rows"]), named_id, strata)
    most = {int(stratum): -(-int((strata == stratum).sum()) // _PIECES) for stratum in crowded}
    held: dict[int, Counter[int]] = {unit: Counter() for unit in named_id[swallowing].tolist()}
    for row in np.flatnonzero(swallowing & np.isin(strata, crowded)):
        held[named_id[row]][int(strata[row])] += 1

    from scipy.cluster.hierarchy import DisjointSet

    pieces, kept = DisjointSet(held), ~swallowing[links["rows"][:, 0]]
    for number in np.flatnonzero(~kept)[np.argsort(-links["agreement"][~kept], kind="stable")]:
        one, other = (pieces[unit] for unit in named_id[links["rows"][number]].tolist())
        together = held[one] + held[other]
        if one != other and all(size <= most[stratum] for stratum, size in together.items()):
            pieces.merge(one, other)
            held[pieces[one]], kept[number] = together, True
    return joined(named_id, pairs=links["rows"][kept])
