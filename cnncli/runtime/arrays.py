"""NumPy arrays and torch tensors as images. Tensors are known by their methods, so torch is never imported."""

from typing import Any, Protocol

import numpy as np

from .errors import UnreadableImage
from .formats import check_size
from .raster import Raster, from_samples

_CHANNELS = (1, 3, 4)
_SHAPES = "(height, width), (height, width, channels) or (channels, height, width), with 1, 3 or 4 channels"


class Tensor(Protocol):
    def detach(self) -> Any: ...


def is_array(source: object) -> bool:
    return isinstance(source, np.ndarray) or (hasattr(source, "detach") and hasattr(source, "numpy"))


def as_numpy(source: Any) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    tensor = source.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16


def read_array(source: np.ndarray | Tensor, any_bands: bool) -> Raster:
    """One image's samples. `any_bands` admits any number of channels, for the caller to pick from."""
    array = as_numpy(source)
    if array.dtype.kind not in "buif":
        raise UnreadableImage(f"an image's values must be numbers, not {array.dtype}")
    samples = _channels_last(array, is_tensor=array is not source, any_bands=any_bands)
    check_size(*samples.shape)
    if samples.dtype == bool:
        samples = samples * np.uint8(255)
    is_plain = samples.dtype.kind == "u" and samples.itemsize <= 2
    return from_samples(samples, 8 * samples.itemsize if is_plain else None)


def _channels_last(array: np.ndarray, is_tensor: bool, any_bands: bool) -> np.ndarray:
    if array.size and array.ndim == 2:
        return array[..., None]
    if array.size and array.ndim == 3:
        could_be_first, could_be_last = array.shape[0] in _CHANNELS, array.shape[2] in _CHANNELS
        if could_be_first and could_be_last and is_tensor:
            raise UnreadableImage(
                f"a tensor shaped {array.shape} could have its channels first or last: "
                "pass a NumPy array shaped (height, width, channels)"
            )
        if could_be_last:
            return array
        if could_be_first:
            return np.moveaxis(array, 0, 2)
        if any_bands:  # by each library's custom
            return np.moveaxis(array, 0, 2) if is_tensor else array
    raise UnreadableImage(f"an image must be shaped {_SHAPES} (or more, with data.bands), not {array.shape}")
