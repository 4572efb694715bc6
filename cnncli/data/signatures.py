"""What is kept of an image in order to know it, or a relative of it, again."""

from collections.abc import Sequence

import numpy as np

from cnncli.data.images import Images, load_images
from cnncli.data.related.thumbnails import SIDE, grey, in_chunks, shrunk
from cnncli.runtime.pixels import Preprocessing
from cnncli.support.files import digest

SIGNATURE = np.dtype(
    [
        ("hash", "S32"),
        ("fingerprint", "S32"),
        ("group", "S32"),  # a digest of the group that the data names, so that no patient's name is stored
        ("thumbnail", "u1", (SIDE, SIDE)),  # blank where the pixels were not looked at
        ("tint", "u1", (3, 4, 4)),  # the colours, which tell a copy from the same shape in another paint
    ]
)
NO_SIGNATURES = np.zeros(0, SIGNATURE)


def signatures(facts: np.ndarray, groups: Sequence[str | None] = (), pixels: np.ndarray | None = None) -> np.ndarray:
    """A SIGNATURE for each image.

    Args:
        facts: the images' hashes and fingerprints, as in `Images.facts`.
        groups: the group that the data names for each, if any.
        pixels: uint8 (images, height, width, channels). Without them only identical images are known again.
    """
    found = np.zeros(len(facts), SIGNATURE)
    found["hash"], found["fingerprint"] = facts["hash"], facts["fingerprint"]
    if any(groups):
        found["group"] = [digest(ascii(name).encode()) if name else "" for name in groups]
    if pixels is not None:
        planes = shrunk(pixels)
        blocks = np.kron(np.eye(4, dtype=np.float32), np.full(SIDE // 4, 4 / SIDE, np.float32))
        found["thumbnail"], found["tint"] = grey(planes), np.rint(blocks @ planes @ blocks.T)
    return found


def are_among(images: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which of these `images` (signatures or facts) are identical to one of the `known` signatures."""
    names = np.concatenate([known["hash"], known["fingerprint"]])
    kinds = [kind for kind in images.dtype.names or () if kind.endswith(("hash", "fingerprint"))]
    return np.any([np.isin(images[kind], names) for kind in kinds], axis=0)


def is_too_small(preprocessing: Preprocessing, facts: np.ndarray) -> bool:
    """Whether this `preprocessing` throws away detail that the thumbnails of images with these `facts` need."""
    side = min(preprocessing.height, preprocessing.width)
    return bool(side < SIDE and np.median(facts["size"].min(axis=1)) > side)


def for_thumbnails(preprocessing: Preprocessing) -> Preprocessing:
    """How to decode images, otherwise as this `preprocessing` says, where only their signatures are wanted."""
    return preprocessing.squashed(2 * SIDE)


def signatures_of(images: Images, groups: Sequence[str | None] = (), *, look: bool = True) -> np.ndarray:
    """The signatures of decoded images. Those of unreadable ones are empty.

    Args:
        images: the images, at any size.
        groups: the group that the data names for each, if any.
        look: whether to look at the pixels.
    """
    found, readable = signatures(images.facts, groups), np.delete(np.arange(len(images.facts)), list(images.errors))
    found[list(images.errors)] = np.zeros((), SIGNATURE)
    if look and len(readable):
        if is_too_small(images.preprocessing, images.facts[readable]):
            images = load_images(images.sources, for_thumbnails(images.preprocessing))

        def fill(part: slice) -> np.ndarray:
            rows = readable[part]
            seen = signatures(images.facts[rows], (), images.take(rows))
            found["thumbnail"][rows], found["tint"][rows] = seen["thumbnail"], seen["tint"]
            return rows

        in_chunks(fill, len(readable), max(1, 500_000 // int(np.prod(images.preprocessing.shape))))
    return found
