"""Arrays, tensors and torch `Dataset`s as samples. Nothing is written out as an image file."""

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from cnncli.config.data import Data
from cnncli.data.manifest import Manifest, Sample, canonical
from cnncli.runtime.arrays import as_numpy, is_array
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.pixels import Source
from cnncli.support import machine
from cnncli.support.text import byte_size

_EXPECTED = "Expected (images, labels), or a torch Dataset whose items are (image, label)."
_SHAPES = "(images, height, width), (images, height, width, channels) or (images, channels, height, width)"


def read_in_memory(by_split: Mapping[str, Any], data: Data, known: Sequence[str] = ()) -> Manifest:
    """The samples of each split's (images, labels) or `Dataset`.

    A label is a name, a number, a list of names, or a row of 0 and 1. Numbers are the places in the `Dataset`'s
    `classes` if it has them, and else names themselves, which must be among the `known` classes of a model.
    """
    if "train" not in by_split or data.path or any(isinstance(path, str) for path in (data.val, data.test)):
        raise UserError("Give data.path, data.val and data.test either all as paths, or all as data in memory.")
    samples, multi_label = [], data.task == "multi"
    for split, source in by_split.items():
        images, labels = _unzipped(source)
        _check_range(images, data)
        names = _names(labels, getattr(getattr(source, "dataset", source), "classes", None), known)  # a Subset's too
        for row, (image, own) in enumerate(zip(images, names, strict=True)):
            if isinstance(image, str | os.PathLike):
                samples.append(Sample(os.path.abspath(image), own, split))
            else:
                samples.append(Sample(f"{split}[{row}]", own, split, image=image))
        multi_label |= data.task == "auto" and any(len(own) != 1 for own in names)
    return Manifest(samples, multi_label)


def _unzipped(source: Any) -> tuple[Sequence[Source], Sequence[Any]]:
    if isinstance(source, list | tuple):
        if len(source) != 2 or not all(isinstance(part, Sized) and getattr(part, "ndim", 1) for part in source):
            raise UserError(_EXPECTED)
        images, labels = source
    elif is_array(source):
        raise UserError(f"These images have no labels. {_EXPECTED}")
    else:
        is_indexed = isinstance(source, Sized) and not hasattr(source, "__iter__")
        images, labels = _read_items(map(source.__getitem__, range(len(source))) if is_indexed else source)
    if getattr(images, "ndim", 3) not in (3, 4):
        raise UserError(f"The images must be shaped {_SHAPES}, not {tuple(images.shape)}.")
    if len(images) != len(labels) or not len(images):
        raise UserError(f"There are {len(images):,} images and {len(labels):,} labels. Each image needs one.")
    return list(images), labels


def _read_items(items: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Each item is read once, so a Dataset's random transforms are drawn once. `augment` draws anew in each epoch."""
    images, labels, size, limit = [], [], 0, machine.memory().available / 2
    for item in items:
        if not isinstance(item, list | tuple) or len(item) != 2:
            raise UserError(f"An item of the data is a {type(item).__name__}. {_EXPECTED}")
        images.append(image := item[0])
        labels.append(item[1])
        size += getattr(image, "nbytes", 0) + 4 * getattr(image, "width", 0) * getattr(image, "height", 0)
        if size > limit:
            raise UserError(
                f"The Dataset's images take over {byte_size(limit)}, which is half of the free memory. "
                "Have it resize them, or give their folder as the data."
            )
    return images, labels


def _check_range(images: Sequence[Any], data: Data) -> None:
    """Normalised floats would be learned as they are, and the model would then misread every ordinary picture."""
    floats = (array for array in map(as_numpy, filter(is_array, images)) if array.dtype.kind == "f" and array.size)
    if not data.levels and (low := min((float(np.nanmin(array)) for array in floats), default=0)) < -1e-3:
        raise UserError(
            f"The images have values down to {low:.3g}. Expected uint8, or floats in 0..1: the model normalises them "
            "itself. If they are measurements, set data.levels to the values of [black, white]."
        )


def _names(labels: Sequence[Any], classes: Sequence[str] | None, known: Sequence[str]) -> list[tuple[str, ...]]:
    rows = [np.ravel(as_numpy(label) if is_array(label) else label).tolist() for label in labels]
    numbers = [[value for value in row if not isinstance(value, str)] for row in rows]
    if any(value is None or value != value or value % 1 for row in numbers for value in row):
        raise UserError("A label must be a name or a whole number; or for several labels, a row of 0 and 1.")
    if widths := {len(row) for row in numbers} - {0, 1}:
        if len(widths) > 1 or any(len(row) < 2 or not set(row) <= {0, 1} for row in numbers):
            raise UserError("Several labels must be a list of names, or a row of 0 and 1 of one length for all images.")
        rows = [np.flatnonzero(row).tolist() for row in numbers]
    places = {int(value) for row in rows for value in row if not isinstance(value, str)}
    if classes is None and known and not {*map(str, places)} <= {*known}:
        raise UserError(f"The labels are numbers, and the model's classes are {listed(known)}. Give their names.")
    if places and (min(places) < 0 or (classes is not None and max(places) >= len(classes))):
        raise UserError(f"The labels run from {min(places)} to {max(places)}, and not every one of those is a class.")
    by_place = {place: str(place if classes is None else classes[place]) for place in places}
    return [
        tuple(canonical(value if isinstance(value, str) else by_place[int(value)]) for value in row) for row in rows
    ]
