"""The `data` keys that say which images are held out."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from cnncli.config.values import Split
from cnncli.layers.options import ConfigError, Options, expecting

DEFAULT_VAL = 0.1


class SplitOptions(Options):
    val: Split | None = None
    """A share of the training images, or a path. By default the data's own validation split, else 0.1."""
    test: Split | None = None
    """Likewise. By default the data's own test split, if it has one."""
    fold: Annotated[str, Field(pattern=r"^\d+/\d+$"), expecting("a fold such as 2/5")] | None = None
    """Such as 2/5: test on the second of five folds. `--folds` sets it."""
    related: bool = True
    """Find related images (copies, frames, shots of one thing), keep them in one split, and count them as one."""

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if sum(share for share in (self.val, self.test) if isinstance(share, float)) >= 1:
            raise ConfigError("val and test together leave nothing to train on.", "test")
        if self.fold:
            index, count = map(int, self.fold.split("/"))
            if not 1 <= index <= count or count < 2:
                raise ConfigError("expected one of at least two folds, such as 2/5.", "fold")
        return self
