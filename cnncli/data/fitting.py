"""Settling from the training images what the config leaves to the data: levels, alpha and the background."""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from cnncli.config.data.pixels import PixelOptions
from cnncli.data.images import Decoded, Images, decode_all, facts_of, load_images
from cnncli.data.manifest import Sample
from cnncli.runtime.errors import UserError
from cnncli.runtime.preprocessing import BACKGROUNDS, Preprocessing
from cnncli.support.progress import log
from cnncli.support.text import counted

_FEW = 0.1  # up to this share of the images are strays, which settle nothing for the others
_LEAST_CONTRAST = 40  # shades between a drawing and its background
_TWELVE_BITS = 1 / 16  # of the full scale of 16 bits


def load_fitted(samples: Sequence[Sample], preprocessing: Preprocessing, options: PixelOptions) -> Images:
    """All the images, under the preprocessing that those given for training call for, which the result holds.

    Args:
        samples: The images, with their labels and splits.
        preprocessing: What `options.preprocessing` gave.
        options: Says which choices are the user's, and so stay.
    """
    images = _load(samples, preprocessing)
    rows = _rows_to_fit(samples, images.facts)
    fitted = _fit(images.facts["traits"][rows], [samples[row] for row in rows], preprocessing, options)
    _announce(preprocessing, fitted, images.facts["traits"][rows])
    if fitted.alpha != preprocessing.alpha:  # the rest is fitted on the colours as they are without it
        return load_fitted(samples, fitted, options)
    return images if fitted == preprocessing else _load(samples, fitted)


def load_as_before(samples: Sequence[Sample], preprocessing: Preprocessing, known: Set[str]) -> Images:
    """The images of a run that is resumed. Those with a `known` hash stay in use, clipped, even outside the range."""
    images = _load(samples, preprocessing)
    in_use = images.are_among(known)
    return replace(images, errors={row: error for row, error in images.errors.items() if not in_use[row]})


def fitted_on_a_few(samples: Sequence[Sample], options: PixelOptions, start: Preprocessing) -> Preprocessing:
    """What `load_fitted` would make of `start`, going by a few images. It caches, prints and refuses nothing."""
    return _look(samples, options, start)[0]


def glance(samples: Sequence[Sample], options: PixelOptions, side: int) -> list[Decoded]:
    """The readable ones among a few images, as RGB squares that are read much as training will read them."""
    _, images = _look(samples, options, options.preprocessing(side).squashed(side))
    if all(image.error for image in images):
        raise UserError(f"None of {len(images)} images tried is readable. {samples[0].path}: {images[0].error}")
    return [image for image in images if not image.error]


def _look(
    samples: Sequence[Sample], options: PixelOptions, start: Preprocessing
) -> tuple[Preprocessing, list[Decoded]]:
    images = list(decode_all([sample.source for sample in samples], start, "Looking"))
    facts = facts_of(images)
    rows = _rows_to_fit(samples, facts)
    try:
        fitted = _fit(facts["traits"][rows], [samples[row] for row in rows], start, options)
    except UserError:
        fitted = start  # a few images are too few to refuse the data by
    if fitted.alpha != start.alpha:
        return _look(samples, options, fitted)
    if fitted != start:
        images = list(decode_all([sample.source for sample in samples], fitted, "Looking"))
    return fitted, images


def _load(samples: Sequence[Sample], preprocessing: Preprocessing) -> Images:
    images = load_images([sample.source for sample in samples], preprocessing)
    return replace(images, paths=[sample.path for sample in samples])


def _rows_to_fit(samples: Sequence[Sample], facts: np.ndarray) -> np.ndarray:
    """The decoded training images, or all that are decoded if the data gives none for training."""
    is_decoded = facts["hash"] != b""
    is_training = is_decoded & np.array([sample.split == "train" for sample in samples], bool)
    return np.flatnonzero(is_training if is_training.any() else is_decoded)


def _fit(traits: np.ndarray, samples: list[Sample], start: Preprocessing, options: PixelOptions) -> Preprocessing:
    if not len(traits):
        return start
    transparent, fitted = traits[traits["is_transparent"]], start
    if options.alpha == "auto" and traits["is_faded"].sum() > max(len(transparent) / 2, _FEW * len(traits)):
        return replace(start, alpha="ignore")
    if options.background == "auto":
        fitted = replace(fitted, background=_clearest_background(transparent["ink"], start.background))

    is_deep = traits["bits"] != 8
    are_deep = is_deep.mean() >= 1 - _FEW
    if options.levels:
        # Among many 8-bit images the levels are for the deep ones alone, unless there are none.
        return replace(
            fitted, full_scale=_common_scale(traits[is_deep]) if are_deep else None if is_deep.any() else 255
        )
    if start.levels is None and are_deep:
        full_scale = _common_scale(traits[is_deep])
        labels = [samples[row].labels for row in np.flatnonzero(is_deep)]
        return replace(fitted, levels=_levels(traits[is_deep], labels, full_scale), full_scale=full_scale)
    if start.levels is None and is_deep.mean() > _FEW and _are_oddly_dark(traits):
        top = traits["full_scale"][is_deep].max()
        raise UserError(
            f"{is_deep.sum():,} of {len(traits):,} training images have more than 8 bits, such as "
            f"{samples[is_deep.argmax()].path}, and beside the others they are nearly black.\n"
            f"  If they hold 12 bits in 16, set data.levels: [0, {top // 16 or top / 16:g}]\n"
            f"  If they really are that dark, set data.levels: [0, {top:g}]"
        )
    return fitted


def _clearest_background(ink: np.ndarray, usual: str) -> str:
    """The one on which the fewest drawings vanish."""
    return min(
        (usual, "white", "black", "gray"), key=lambda name: np.sum(np.abs(ink - BACKGROUNDS[name]) < _LEAST_CONTRAST)
    )


def _common_scale(deep: np.ndarray) -> float | None:
    """The full scale that most images' type gives, or else that all their values suggest. None for measurements."""
    declared = deep["full_scale"][deep["bits"] > 0]
    if 2 * len(declared) > len(deep):
        scales, counts = np.unique(declared, return_counts=True)
        return float(scales[counts.argmax()])
    scales = np.unique(deep["full_scale"])
    return float(scales[0]) or None if len(scales) == 1 else None


def _levels(deep: np.ndarray, labels: list[tuple[str, ...]], full_scale: float | None) -> tuple[float, float]:
    own = np.where(deep["full_scale"] > 0, deep["full_scale"], full_scale or 1)
    darkest, brightest = (deep[end] * (full_scale / own if full_scale else 1) for end in ("darkest", "brightest"))
    # Quantiles, so that a few burnt-out images do not squeeze all the others into the darkest shades.
    black, white = np.quantile(darkest, 0.01, method="lower"), np.quantile(brightest, 0.99, method="higher")
    rows_of = defaultdict(list)
    for row, names in enumerate(labels):
        for name in names:
            rows_of[name].append(row)
    for rows in rows_of.values():  # a rare class may be the very images that the quantiles leave out
        black, white = min(black, np.median(darkest[rows])), max(white, np.median(brightest[rows]))
    if full_scale:  # resizing overshoots at sharp edges
        black, white = max(black, 0), min(white, full_scale)
    return float(black), float(white if white > black else black + max(1e-3, 1e-3 * abs(black)))


def _are_oddly_dark(traits: np.ndarray) -> bool:
    """Whether all deep images lie at the very bottom of their scale, where hardly any 8-bit image does."""
    is_deep, is_dark = traits["bits"] != 8, traits["brightest"] <= 1.05 * _TWELVE_BITS * traits["full_scale"]
    is_dark &= traits["full_scale"] > 0
    is_mixed = is_deep.any() and not is_deep.all()
    return bool(is_mixed and is_dark[is_deep].mean() >= 1 - _FEW and is_dark[~is_deep].mean() < 0.01)


def _announce(start: Preprocessing, fitted: Preprocessing, traits: np.ndarray) -> None:
    if fitted.levels and not start.levels:
        log.info(
            f"Images with more than 8 bits are read from {fitted.levels[0]:g} (black) to {fitted.levels[1]:g} (white)."
        )
    if fitted.levels is None and _are_oddly_dark(traits):
        deep = counted(int(np.sum(traits["bits"] != 8)), "image")
        log.warning(f"{deep} with more than 8 bits will be nearly black beside the others; see data.levels.")
    if fitted.alpha != start.alpha:
        log.warning(
            "A band that is marked as alpha would fade whole pictures, as infrared does, so it is left out. "
            "If it is transparency, set data.alpha: blend. To learn from it, pick it in data.bands, such as [4, 1, 2]."
        )
    if fitted.background != start.background:
        log.info(f"Transparency shows {fitted.background}, since some drawings would vanish on {start.background}.")
    if paged := int(traits["has_more_pages"].sum()):
        log.info(f"Only the first page or frame is read of {counted(paged, 'image')}; data.bands picks a TIFF's pages.")
