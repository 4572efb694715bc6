"""Layers that summarise maps."""

from math import prod
from typing import Literal, Self

from pydantic import field_validator, model_validator

from cnncli.layers.base import Layer, Modules, Shape, Window
from cnncli.layers.kinds.basic import Width
from cnncli.layers.kinds.sliding import Padding, padded_window, sides_after, window_caption
from cnncli.layers.options import ConfigError, Size, pair

PoolType = Literal["max", "avg", "sum"]


class Pool(Layer):
    """Shrinks each map by keeping one value for each window."""

    key, main, takes = "pool", "type", "maps"

    type: PoolType = "max"
    """Which value is kept."""
    size: Size = 2
    """The window's side, or [height, width]."""
    stride: Size | None = None
    """Pixels from one window to the next; by default its size."""
    padding: Padding = "valid"
    """As for conv, up to half the window. The padding takes no part in a maximum or an average."""

    @field_validator("type", mode="before")
    @classmethod
    def _is_no_size(cls, written: object) -> object:
        if str(written).isdecimal():
            raise ConfigError(f"a bare value is max, avg or sum. For the window, write `pool: {{size: {written}}}`.")
        return written

    @model_validator(mode="after")
    def _every_window_has_pixels(self) -> Self:
        if any(2 * window.after > window.extent for window in (self.window(0), self.window(1))):
            raise ConfigError("may be at most half the window's size.", "padding")
        return self

    def window(self, axis: int) -> Window:
        return padded_window(pair(self.size)[axis], pair(self.stride or self.size)[axis], self.padding, axis)

    def describe(self) -> str:
        return ", ".join(window_caption(f"{self.type} pool", self.size, self.stride or self.size))

    def shape(self, in_shape: Shape) -> Shape:
        return in_shape[0], *sides_after(self, in_shape)

    def modules(self, in_shape: Shape) -> Modules:
        from cnncli.layers.modules import POOLS, UnevenPool

        down, across = self.window(0), self.window(1)
        geometry = (down.extent, across.extent), (down.jump, across.jump)
        if (down.before, across.before) == (down.after, across.after):
            return {"": POOLS[self.type](*geometry, padding=(down.before, across.before))}
        return {"": UnevenPool(self.type, *geometry, (across.before, across.after, down.before, down.after))}


class GlobalPool(Layer):
    """Reduces each map to one number."""

    key, main, takes = "global_pool", "type", "maps"

    type: PoolType = "avg"
    """Which number."""

    def describe(self) -> str:
        return f"global, {self.type} pool"

    def shape(self, in_shape: Shape) -> Shape:
        return in_shape[:1]

    def modules(self, in_shape: Shape) -> Modules:
        from cnncli.layers import modules

        return {"": modules.GlobalPool(self.type)}


class SqueezeExcite(Layer):
    """Scales each map by a gate from 0 to 1, which two small dense layers work out from the means of all the maps."""

    key, main, takes, is_local = "squeeze_excite", "reduction", "maps", False

    reduction: Width = 4
    """The first dense layer has this many times fewer units than there are maps, and at least one."""

    def _units(self, channels: int) -> int:
        return max(1, channels // self.reduction)

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        channels, units = in_shape[0], self._units(in_shape[0])
        return 2 * channels * units + channels + units, 2 * channels * units

    def modules(self, in_shape: Shape) -> Modules:
        from cnncli.layers import modules

        return {"": modules.SqueezeExcite(in_shape[0], self._units(in_shape[0]))}


class Flatten(Layer):
    """Lays the maps out as one vector."""

    key, takes = "flatten", "maps"

    def shape(self, in_shape: Shape) -> Shape:
        return (prod(in_shape),)

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return {"": nn.Flatten()}
