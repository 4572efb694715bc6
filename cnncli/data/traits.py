"""A few numbers about each decoded image, from which training settles its preprocessing."""

from typing import NamedTuple

import numpy as np

from cnncli.runtime.pixels import Picture

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_NEARLY_CLEAR, _NEARLY_OPAQUE = 2, 250
_FLAT_SPREAD = 0.01  # as a share of the brightest value


class Traits(NamedTuple):
    bits: int = 8  # 0 if the type does not say what is white
    full_scale: float = 255  # 0 for measurements
    darkest: float = 0
    brightest: float = 0
    has_more_pages: bool = False
    is_transparent: bool = False
    ink: float = 0  # how bright the visible part of a transparent image is, out of 255
    is_faded: bool = False  # alpha veils a picture that the colours hold, instead of cutting a shape out of it


TRAITS = np.dtype([(name, {int: "u1", float: "f4", bool: "?"}[kind]) for name, kind in Traits.__annotations__.items()])


def traits_of(picture: Picture) -> Traits:
    original = picture.original
    values = picture.pixels if original.values is None else original.values
    traits = Traits(original.bits or 0, original.full_scale or 0, values.min(), values.max(), original.has_more_pages)
    if original.rgba is None:
        return traits
    colours, alpha = original.rgba[..., :3].reshape(-1, 3), original.rgba[..., 3].ravel()
    is_veil = not alpha.any() or np.mean((alpha > _NEARLY_CLEAR) & (alpha < _NEARLY_OPAQUE)) > 0.5
    # A drawing may lie wholly in its alpha, over one flat colour.
    is_flat = _is_flat(colours) and (original.values is None or _is_flat(values.reshape(-1, values.shape[2])))
    is_faded = bool(is_veil and not is_flat)
    ink = float(np.average(colours @ _LUMA, weights=alpha)) if alpha.any() else np.nan
    return traits._replace(is_transparent=True, ink=ink, is_faded=is_faded)


def _is_flat(colours: np.ndarray) -> bool:
    return bool(np.ptp(colours, axis=0).max() <= _FLAT_SPREAD * colours.max())
