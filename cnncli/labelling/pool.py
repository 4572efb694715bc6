"""The images of a session, and what has been worked out about them so far."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from cnncli.config.data import Data
from cnncli.data.fitting import fitted_on_a_few
from cnncli.data.manifest import Sample
from cnncli.data.splits import first_rows
from cnncli.labelling.space import Space
from cnncli.runtime.errors import UserError
from cnncli.runtime.pixels import Preprocessing
from cnncli.support.files import digest

_FEW, _MORE = 12, 200  # images


class Pool:
    """`samples` in a random order that depends only on the names that `name_of` gives their paths.

    So the first rows are a random sample, the same in every session, and new images fall in among them by chance.
    Other threads fill in the features, the related shots and the unreadable images.
    """

    def __init__(self, samples: Sequence[Sample], name_of: Callable[[str], str], data: Data) -> None:
        self.data = data
        self.samples = sorted(samples, key=lambda sample: digest(os.fsencode(name_of(sample.path))))
        self.paths = [sample.path for sample in self.samples]
        # Not row numbers, which a tab left open over a restart would apply to other images.
        self.ids = [digest(os.fsencode(path))[:16] for path in self.paths]
        self.is_training = np.array([sample.split == "train" for sample in self.samples], bool)
        self.space = Space(len(self))
        self.is_unreadable = np.zeros(len(self), bool)
        self.shot_id = np.arange(len(self))  # equal for shots of the same thing, which are labelled together
        # Equal for those, and within the data's own groups. A score keeps them together.
        self.group_id = first_rows(np.array([os.fsencode(sample.group or "") for sample in self.samples]))
        self.failure: str | None = None  # why features have stopped coming
        self._rows = {name: row for row, name in enumerate(self.ids)}

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def look(self) -> Preprocessing:
        """How the images' values are read."""
        return look_of(self.samples, self.data)

    def row_of(self, image_id: str) -> int:
        """The row of the image that `ids` calls `image_id`."""
        if image_id not in self._rows:
            raise UserError("That image is not among this data. Reload the page.")
        return self._rows[image_id]


def look_of(samples: Sequence[Sample], data: Data) -> Preprocessing:
    """How to read the values of `samples`, where the settings in `data` leave that open, judged by the first ones."""
    usual = data.preprocessing(64)
    fitted = fitted_on_a_few(samples[:_FEW], data, usual)
    # Most data needs nothing fitted, and is not kept waiting. The range of deep images takes more than a few.
    return usual if fitted == usual else fitted_on_a_few(samples[:_MORE], data, usual)
