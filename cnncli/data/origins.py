"""How each label in a label file came about, and which of them give an honest score."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np

ORIGIN_COLUMN = "origin"
NO_LABELS = "[]"  # in a multi-label file, the image shows none of the labels; an empty cell means not labelled yet

_ENOUGH_RANDOM = 30


class Origin(StrEnum):
    """The values of a label file's `origin` column."""

    GIVEN = ""  # it came with the data, or was typed by hand
    RANDOM = "random"  # a person labelled an image that was drawn at random
    CHOSEN = "chosen"  # a person labelled an image that was picked on purpose, often for being hard
    RELATED = "related"  # copied from another shot of the same thing
    MODEL = "model"  # the model's suggestion, which nobody checked
    UNUSABLE = "unusable"  # no label: the image is to be left out


def may_score(origins: Sequence[Origin]) -> np.ndarray:
    """A mask of the labels that are a fair test: the random share, and the given labels while that share is small.

    `origins` has an entry for each labelled image.
    """
    is_random = np.array([origin is Origin.RANDOM for origin in origins], bool)
    if is_random.sum() >= _ENOUGH_RANDOM:
        return is_random
    return is_random | np.array([origin is Origin.GIVEN for origin in origins], bool)
