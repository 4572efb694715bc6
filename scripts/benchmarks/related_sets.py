"""Sets of related images whose true groups are known, made from any photos."""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

Rng = np.random.Generator


def saved(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def resized(image: Image.Image, rng: Rng) -> Image.Image:
    scale = rng.uniform(0.4, 0.9)
    return saved(image.resize([max(32, round(side * scale)) for side in image.size]), int(rng.integers(40, 90)))


def exposed(image: Image.Image, rng: Rng) -> Image.Image:
    gamma = rng.uniform(0.7, 1.4)
    return ImageEnhance.Brightness(image.point(lambda v: 255 * (v / 255) ** gamma)).enhance(rng.uniform(0.5, 1.6))


def window(image: Image.Image, share: float, x: float, y: float) -> Image.Image:
    """`share` of each side. `x` and `y` run from 0 (left, top) to 1."""
    left, top = x * (1 - share), y * (1 - share)
    return image.crop(tuple(np.tile(image.size, 2) * (left, top, left + share, top + share)))


def cropped(image: Image.Image, rng: Rng) -> Image.Image:
    return window(image, rng.uniform(0.8, 0.97), *rng.random(2))


def turned(image: Image.Image, rng: Rng) -> Image.Image:
    return image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)


def mirrored(image: Image.Image, rng: Rng) -> Image.Image:
    return image.transpose(Image.Transpose(int(rng.integers(7))))


def augmented(image: Image.Image, rng: Rng) -> Image.Image:
    """All at once, as labelling services pad a data set."""
    return resized(exposed(turned(window(mirrored(image, rng), rng.uniform(0.85, 1), *rng.random(2)), rng), rng), rng)


def noisy(image: Image.Image, rng: Rng) -> Image.Image:
    pixels = np.asarray(image)
    return Image.fromarray((pixels + rng.normal(0, 5, pixels.shape)).clip(0, 255).astype(np.uint8))


def burst(image: Image.Image, count: int, rng: Rng) -> Iterator[Image.Image]:
    """A shaking camera, and something that moves in front of it."""
    for _ in range(count):
        shot = window(image, 0.92, *rng.random(2))
        thing = image.resize((shot.width // 4, shot.height // 4))
        shot.paste(thing, tuple((rng.random(2) * 0.75 * shot.size).astype(int).tolist()))
        yield noisy(shot, rng)


def frames(image: Image.Image, count: int, rng: Rng) -> Iterator[Image.Image]:
    """A pan across the picture."""
    for place in np.linspace(0, 1, count):
        yield noisy(window(image, 0.7, place, 0.5 + 0.3 * np.sin(3 * place)), rng)


def copies(change: Callable[[Image.Image, Rng], Image.Image]) -> Callable[..., list[Image.Image]]:
    return lambda image, count, rng: [image, *(change(image, rng) for _ in range(count - 1))]


KINDS = {change.__name__: copies(change) for change in (resized, exposed, cropped, turned, mirrored, augmented)}
KINDS |= {"burst": burst, "frames": frames}


def tile_shots(root: Path) -> list[list[Path]]:
    """The magnetic tiles' photos, tile by tile: in order of their numbers, each tile's exposures count upwards."""
    tiles: list[list[Path]] = []
    for folder in sorted(root.glob("MT_*")):
        previous = np.inf
        numbered = {tuple(map(int, re.findall(r"\d+", path.stem))): path for path in folder.glob("Imgs/*.jpg")}
        for exposure, number in sorted(numbered, key=lambda pair: pair[1]):
            if exposure <= previous:
                tiles.append([])
            tiles[-1].append(numbered[exposure, number])
            previous = exposure
    return tiles


def pair_recall(found: np.ndarray, truth: np.ndarray) -> float:
    """The share of the truly related pairs that are in one of the groups found."""

    def pairs(*ids: np.ndarray) -> int:
        sizes = np.unique(np.column_stack(ids), axis=0, return_counts=True)[1]
        return int(sizes @ (sizes - 1))

    return pairs(found, truth) / pairs(truth)
