"""The `data` keys that say how a file becomes pixels."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, field_validator

from cnncli.layers.options import ConfigError, Options, Size, expecting, pair
from cnncli.runtime.preprocessing import Preprocessing

_Band = Annotated[int, Field(ge=1)]
Bands = Annotated[_Band | tuple[_Band] | tuple[_Band, _Band, _Band], expecting("one band or three, counted from 1")]
Levels = Annotated[tuple[float, float], expecting("[black, white]")]


class PixelOptions(Options):
    size: Size | None = None
    """The side in pixels, or [height, width]. By default a backbone's own size, else 64."""
    color: Literal["rgb", "gray"] = "rgb"
    """Three channels or one."""
    resize: Literal["squash", "pad", "crop"] = "squash"
    """squash and pad keep the whole picture; crop keeps its middle."""
    background: Literal["auto", "white", "gray", "black"] = "auto"
    """What shows through transparency and fills padding. auto is white, unless drawings would vanish on it."""
    alpha: Literal["auto", "blend", "ignore"] = "auto"
    """Whether alpha is transparency. auto ignores a band that would fade whole pictures, as infrared does."""
    bands: Bands | None = None
    """Of a multi-band image, the band to read as grey or the three to read as [red, green, blue], counted from 1."""
    levels: Levels | None = None
    """The values that become [black, white]. By default fitted to training images that have more than 8 bits."""

    @field_validator("levels")
    @classmethod
    def _black_comes_first(cls, levels: tuple[float, float] | None) -> tuple[float, float] | None:
        if levels and levels[0] >= levels[1]:
            raise ConfigError("black must be less than white.")
        return levels

    def preprocessing(
        self, size: int | tuple[int, int], resample: str = "bilinear", earlier: Preprocessing | None = None
    ) -> Preprocessing:
        """The preprocessing that these keys ask for. `data.fitting` then settles what they leave to the data.

        Args:
            size: The side, or (height, width), that the model takes.
            resample: Pillow's name of the filter to resize with.
            earlier: That of a model to go on from, which is kept wherever these keys leave the choice open.
        """
        height, width = pair(size)
        start = earlier or Preprocessing(height, width)
        return replace(
            start,
            height=height,
            width=width,
            color=self.color,
            resize=self.resize,
            resample=resample,
            background=start.background if self.background == "auto" else self.background,
            alpha=start.alpha if self.alpha == "auto" else self.alpha,
            bands=(self.bands,) if isinstance(self.bands, int) else self.bands or start.bands,
            levels=self.levels or start.levels,
            whites=None,
            full_scale=None if self.levels else start.full_scale,
        )
