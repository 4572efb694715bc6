"""Finding resized and re-encoded copies, in time that grows with n log n."""

from collections.abc import Iterator

import numpy as np

from cnncli.data.images import Images

SIDE = 32

_ORDERINGS, _WINDOW = 24, 3
_MOST_BITS_APART = 10
# Between two thumbnails, as shares of their contrast. Compression keeps brightness far better than colour.
_MOST_IN_BRIGHTNESS, _MOST_IN_COLOUR, _MOST_AT_ONE_PIXEL = 0.12, 0.25, 0.5
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_CHUNK = 4096


def lookalike_pairs(images: Images, rows: np.ndarray) -> list[tuple[int, int]]:
    """Pairs among these rows of 32x32 thumbnails that show the same picture.

    Perceptual hashes are sorted under many orders of their bits. Near hashes become neighbours under some order,
    so each is compared with only a few others, and the thumbnails then decide.
    """
    if len(rows) < 2:
        return []
    bits = np.concatenate([_hash_bits(images.take(part)) for part in _chunks(rows)])
    hashes, rng, candidates = _packed(bits), np.random.default_rng(0), []
    for _ in range(_ORDERINGS):
        order = np.argsort(_packed(bits[:, rng.permutation(64)]), kind="stable")
        for distance in range(1, _WINDOW + 1):
            first, second = order[:-distance], order[distance:]
            near = np.bitwise_count(hashes[first] ^ hashes[second]) <= _MOST_BITS_APART
            candidates.append(np.minimum(first, second)[near] * len(rows) + np.maximum(first, second)[near])
        candidates = [np.unique(np.concatenate(candidates))]
    pairs = rows[np.stack(np.divmod(candidates[0], len(rows)), axis=1)]
    return [(a, b) for part in _chunks(pairs) for a, b in part[_are_alike(images, part)].tolist()]


def _chunks(items: np.ndarray) -> Iterator[np.ndarray]:
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))


def _hash_bits(pixels: np.ndarray) -> np.ndarray:
    """Which of the 64 slowest waves in each picture are stronger than their median."""
    waves = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(SIDE) + 0.5) / SIDE).astype(np.float32)
    strengths = (waves @ (pixels @ np.ones(3, np.float32)) @ waves.T).reshape(len(pixels), 64)
    return strengths > np.median(strengths, axis=1, keepdims=True)


def _packed(bits: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.packbits(bits, axis=1)).view(np.uint64)[:, 0]


def _are_alike(images: Images, pairs: np.ndarray) -> np.ndarray:
    first, second = (images.take(side).astype(np.float32) for side in pairs.T)
    contrast = np.minimum((first @ _LUMA).std(axis=(1, 2)), (second @ _LUMA).std(axis=(1, 2)))
    colour, brightness = (first - second) ** 2, ((first - second) @ _LUMA) ** 2
    return (
        (np.sqrt(brightness.mean(axis=(1, 2))) <= _MOST_IN_BRIGHTNESS * contrast)
        & (np.sqrt(colour.mean(axis=(1, 2, 3))) <= _MOST_IN_COLOUR * contrast)
        # Compression spreads its error, whereas two shots of one scene or two garments differ sharply somewhere.
        & (np.sqrt(brightness.max(axis=(1, 2))) <= _MOST_AT_ONE_PIXEL * contrast)
    )
