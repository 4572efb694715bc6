"""Layers that slide filters over maps."""

from math import prod
from typing import Literal, Self

from pydantic import model_validator

from cnncli.layers.base import Modules, Shape, Window
from cnncli.layers.kinds.basic import Weighted, Width
from cnncli.layers.kinds.sliding import Padding, padded_window, sides_after, window_caption
from cnncli.layers.options import ConfigError, Size, pair

_MOST_WHITENED = 768


class Convolution(Weighted):
    takes = "maps"

    kernel: Size = 3
    """The filter's side, or [height, width]."""
    stride: Size = 1
    """Pixels from one position to the next."""
    padding: Padding = "valid"
    """valid (none), same (keeps the size, divided by the stride), or pixels on each side."""
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"
    """What the padding holds."""
    dilation: Size = 1
    """Pixels from one of the filter's taps to the next."""

    @model_validator(mode="after")
    def _mode_needs_padding(self) -> Self:
        if self.padding_mode != "zeros" and not (self.window(0).after or self.window(1).after):
            raise ConfigError("has no effect without padding. Add `padding: same`.", "padding_mode")
        return self

    def filters_and_groups(self, channels: int) -> tuple[int, int]:
        raise NotImplementedError

    def window(self, axis: int) -> Window:
        extent = (pair(self.kernel)[axis] - 1) * pair(self.dilation)[axis] + 1
        return padded_window(extent, pair(self.stride)[axis], self.padding, axis)

    def describe(self) -> str:
        return self._caption(*window_caption(self.key, self.kernel, self.stride))

    def shape(self, in_shape: Shape) -> Shape:
        spare = {"reflect": 1, "circular": 0}.get(self.padding_mode)  # these copy their padding from inside the map
        if spare is not None and any(self.window(axis).after > in_shape[1 + axis] - spare for axis in (0, 1)):
            raise ConfigError(f"{in_shape[1]}x{in_shape[2]} is too small for {self.padding_mode} padding. Use zeros.")
        return self.filters_and_groups(in_shape[0])[0], *sides_after(self, in_shape)

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        filters, groups = self.filters_and_groups(in_shape[0])
        weights = filters * in_shape[0] // groups * prod(pair(self.kernel))
        return weights + self._bias_parameters(filters), weights * prod(self.shape(in_shape)[1:])

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        from cnncli.layers.modules import PADS, Whitening

        modules: Modules = {}
        down, across = self.window(0), self.window(1)
        padding = down.before, across.before
        if padding != (down.after, across.after):  # an even kernel pads unevenly, which Conv2d cannot do itself
            modules["_pad"] = PADS[self.padding_mode]((across.before, across.after, down.before, down.after))
            padding = 0, 0
        filters, groups = self.filters_and_groups(in_shape[0])
        modules[""] = (Whitening if isinstance(self, Whiten) else nn.Conv2d)(
            in_shape[0],
            filters,
            self.kernel,
            self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=groups,
            bias=not self.batchnorm,
            padding_mode=self.padding_mode if any(padding) else "zeros",
        )
        return self._with_norm_and_activation(modules, in_shape)


class Conv(Convolution):
    """Slides learned filters over the image."""

    key, main = "conv", "filters"

    filters: Width = 32
    """How many filters, and so how many maps come out."""
    groups: Width = 1
    """Split the channels into this many groups that do not mix."""

    def filters_and_groups(self, channels: int) -> tuple[int, int]:
        if channels % self.groups or self.filters % self.groups:
            raise ConfigError(
                f"{self.groups} groups must divide both the {channels} channels that come in "
                f"and the {self.filters} filters."
            )
        return self.filters, self.groups


class Depthwise(Convolution):
    """A convolution that filters each channel on its own."""

    key, main = "depthwise", "kernel"

    multiplier: Width = 1
    """Filters for each channel."""

    def filters_and_groups(self, channels: int) -> tuple[int, int]:
        return channels * self.multiplier, channels


class Whiten(Convolution):
    """A first convolution that is not learned: its filters are fitted so that their outputs are uncorrelated.

    There is one for each value in a patch, and its negative, so that an activation loses nothing.
    """

    key, main = "whiten", "kernel"

    kernel: Size = 2
    """The patch's side, or [height, width]."""

    def filters_and_groups(self, channels: int) -> tuple[int, int]:
        if (values := channels * prod(pair(self.kernel))) > _MOST_WHITENED:
            raise ConfigError(
                f"a patch holds {values:,} values, and the limit is {_MOST_WHITENED:,}. Lower the kernel."
            )
        return 2 * values, 1

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        return 2 * self.shape(in_shape)[0] if self.batchnorm else 0, super().costs(in_shape)[1]
