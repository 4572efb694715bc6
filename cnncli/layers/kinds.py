"""Every layer that a stack can name. Torch is imported only when modules are asked for."""

from math import prod
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from cnncli.layers.base import ActivationName, AnyLayer, Layer, Modules, Shape, Window
from cnncli.layers.options import ConfigError, Size, expecting, pair
from cnncli.layers.pretrained import Pretrained as Pretrained

if TYPE_CHECKING:
    from torch import nn

_MOST_WHITENED = 768

Width = Annotated[int, Field(ge=1, le=1_000_000)]
Margin = Annotated[int, Field(ge=0, le=1024)]
Padding = Annotated[
    Literal["valid", "same"] | Margin | tuple[Margin, Margin], expecting("valid, same or a number of pixels")
]
PoolType = Literal["max", "avg", "sum"]


def _activation(name: str) -> Modules:
    from torch import nn

    kinds = {
        "relu": nn.ReLU,
        "leaky_relu": nn.LeakyReLU,
        "sigmoid": nn.Sigmoid,
        "tanh": nn.Tanh,
        "gelu": nn.GELU,
        "silu": nn.SiLU,
    }
    return {} if name == "linear" else {"_activation": kinds[name]()}


def _slide(in_shape: Shape, window: Window, padding: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """The height and width left by sliding a window over maps that are padded by so much in all."""
    height, width = (
        (side + pad - extent) // stride + 1
        for side, pad, extent, stride in zip(in_shape[1:], padding, *window, strict=True)
    )
    if min(height, width) < 1:
        raise ConfigError(
            f"the image shrinks to nothing: a {window[0][0]}x{window[0][1]} window does not fit the "
            f"{in_shape[1]}x{in_shape[2]} that is left. Raise data.size, use `padding: same`, or remove a pool."
        )
    return height, width


class Weighted(Layer):
    """A layer with weights, which may end in a norm and an activation."""

    activation: ActivationName | None = None
    """relu, unless it is named here or by an `activation` layer that follows."""
    batchnorm: bool = False
    """Normalise before the activation."""

    def _with_ending(self, modules: Modules, in_shape: Shape) -> Modules:
        if self.batchnorm:
            modules["_norm"] = BatchNorm().modules(self.shape(in_shape))[""]
        return modules | _activation(self.activation or "relu")

    def _offsets(self, width: int) -> int:
        return width * (2 if self.batchnorm else 1)  # a norm's scale and shift replace the bias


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
        if self.padding_mode != "zeros" and not any(self.total_padding()):
            raise ConfigError("has no effect without padding. Add `padding: same`.", "padding_mode")
        return self

    def filters_and_groups(self, channels: int) -> tuple[int, int]:
        raise NotImplementedError

    def module_type(self) -> type["nn.Conv2d"]:
        from torch import nn

        return nn.Conv2d

    def window(self, in_shape: Shape) -> Window:
        height, width = ((k - 1) * d + 1 for k, d in zip(pair(self.kernel), pair(self.dilation), strict=True))
        return (height, width), pair(self.stride)

    def total_padding(self) -> tuple[int, int]:
        """Rows and columns added, both sides together."""
        if self.padding == "same":
            height, width = self.window(())[0]
            return height - 1, width - 1
        rows, columns = (0, 0) if self.padding == "valid" else pair(self.padding)
        return 2 * rows, 2 * columns

    def shape(self, in_shape: Shape) -> Shape:
        spare = {"reflect": 1, "circular": 0}.get(self.padding_mode)
        for side, padding in zip(in_shape[1:], self.total_padding(), strict=True):
            if spare is not None and (padding + 1) // 2 > side - spare:
                raise ConfigError(
                    f"{in_shape[1]}x{in_shape[2]} is too small for {self.padding_mode} padding. Use zeros."
                )
        return self.filters_and_groups(in_shape[0])[0], *_slide(in_shape, self.window(in_shape), self.total_padding())

    def _weights(self, in_shape: Shape) -> int:
        filters, groups = self.filters_and_groups(in_shape[0])
        return filters * in_shape[0] // groups * prod(pair(self.kernel))

    def parameters(self, in_shape: Shape) -> int:
        return self._weights(in_shape) + self._offsets(self.shape(in_shape)[0])

    def multiply_adds(self, in_shape: Shape) -> int:
        return self._weights(in_shape) * prod(self.shape(in_shape)[1:])

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        modules: Modules = {}
        rows, columns = self.total_padding()
        if rows % 2 or columns % 2:  # an even kernel pads unevenly, which a convolution cannot do itself
            pads = {
                "zeros": nn.ZeroPad2d,
                "reflect": nn.ReflectionPad2d,
                "replicate": nn.ReplicationPad2d,
                "circular": nn.CircularPad2d,
            }
            sides = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
            modules["_pad"], rows, columns = pads[self.padding_mode](sides), 0, 0
        filters, groups = self.filters_and_groups(in_shape[0])
        modules[""] = self.module_type()(
            in_shape[0],
            filters,
            self.kernel,
            self.stride,
            padding=(rows // 2, columns // 2),
            dilation=self.dilation,
            groups=groups,
            bias=not self.batchnorm,
            padding_mode=self.padding_mode if rows or columns else "zeros",
        )
        return self._with_ending(modules, in_shape)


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

    def parameters(self, in_shape: Shape) -> int:
        return self._offsets(self.shape(in_shape)[0]) if self.batchnorm else 0

    def module_type(self) -> type["nn.Conv2d"]:
        from cnncli.layers.modules import Whitening

        return Whitening


class Pool(Layer):
    """Shrinks each map by keeping one value for each window."""

    key, main, takes = "pool", "type", "maps"

    type: PoolType = "max"
    """Which value is kept."""
    size: Size = 2
    """The window's side, or [height, width]."""
    stride: Size | None = None
    """Pixels from one window to the next; by default its size."""

    @field_validator("type", mode="before")
    @classmethod
    def _is_no_size(cls, written: object) -> object:
        if str(written).isdecimal():
            raise ConfigError(f"a bare value is max, avg or sum. For the window, write `pool: {{size: {written}}}`.")
        return written

    def window(self, in_shape: Shape) -> Window:
        return pair(self.size), pair(self.stride or self.size)

    def shape(self, in_shape: Shape) -> Shape:
        return in_shape[0], *_slide(in_shape, self.window(in_shape))

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        from cnncli.layers.modules import SumPool

        return {"": {"max": nn.MaxPool2d, "avg": nn.AvgPool2d, "sum": SumPool}[self.type](*self.window(in_shape))}


class GlobalPool(Layer):
    """Reduces each map to one number."""

    key, main, takes = "global_pool", "type", "maps"

    type: PoolType = "avg"
    """Which number."""

    def shape(self, in_shape: Shape) -> Shape:
        return in_shape[:1]

    def modules(self, in_shape: Shape) -> Modules:
        from cnncli.layers import modules

        return {"": modules.GlobalPool(self.type)}


class Flatten(Layer):
    """Lays the maps out as one vector."""

    key, takes = "flatten", "maps"

    def shape(self, in_shape: Shape) -> Shape:
        return (prod(in_shape),)

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return {"": nn.Flatten()}


class Dense(Weighted):
    """Connects every input to every unit."""

    key, main, takes = "dense", "units", "vector"

    units: Width
    """How many values come out."""

    def shape(self, in_shape: Shape) -> Shape:
        return (self.units,)

    def parameters(self, in_shape: Shape) -> int:
        return self.multiply_adds(in_shape) + self._offsets(self.units)

    def multiply_adds(self, in_shape: Shape) -> int:
        return in_shape[0] * self.units

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return self._with_ending({"": nn.Linear(in_shape[0], self.units, bias=not self.batchnorm)}, in_shape)


class Activation(Layer):
    """A non-linearity. After a conv or dense (also past batchnorm, pool or dropout) it replaces their relu."""

    key, main = "activation", "type"

    type: ActivationName = "relu"
    """Which function."""

    def modules(self, in_shape: Shape) -> Modules:
        return _activation(self.type)


class BatchNorm(Layer):
    """Standardises each channel over the batch, then scales and shifts it."""

    key = "batchnorm"

    def parameters(self, in_shape: Shape) -> int:
        return 2 * in_shape[0]

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return {"": (nn.BatchNorm2d if len(in_shape) == 3 else nn.BatchNorm1d)(in_shape[0])}


class Dropout(Layer):
    """Zeroes values at random during training, against overfitting."""

    key, main = "dropout", "rate"

    rate: float = Field(default=0.5, ge=0, lt=1)
    """The share of values that are zeroed."""

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return {"": nn.Dropout(self.rate)}


class Residual(Layer):
    """Adds its input to the output of its layers, through a 1x1 convolution where their shapes differ.

    An `activation` layer after it replaces the relu of its last conv or dense, as in ResNet.
    """

    key, main = "residual", "layers"

    layers: list[AnyLayer] = Field(min_length=1)
    """The layers that the input skips."""


class Repeat(Layer):
    """Its layers several times over, each time with weights of their own."""

    key = "repeat"

    times: int = Field(ge=1, le=1000)
    """How often."""
    layers: list[AnyLayer] = Field(min_length=1)
    """The layers to repeat."""


class Output(Layer):
    """The last layer, sized from the data. It is added if the stack does not name it."""

    key, main, takes = "output", "type", "vector"

    type: Literal["auto", "softmax", "sigmoid"] = "auto"
    """sigmoid is one logistic unit for two classes, or one for each label; auto follows the data."""
