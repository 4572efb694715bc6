"""Every layer that a stack can name. Torch is imported only when modules are asked for."""

from math import prod
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from cnncli.layers.base import ActivationName, AnyLayer, Chain, Layer, LayerPlan, Modules, Shape, Window, window_of
from cnncli.layers.options import ConfigError, Size, expecting, pair
from cnncli.layers.pretrained import Pretrained as Pretrained

_MOST_WHITENED = 768

Width = Annotated[int, Field(ge=1, le=1_000_000)]
Margin = Annotated[int, Field(ge=0, le=1024)]
Padding = Annotated[
    Literal["valid", "same"] | Margin | tuple[Margin, Margin], expecting("valid, same or a number of pixels")
]
PoolType = Literal["max", "avg", "sum"]


def _activation(name: str) -> Modules:
    from cnncli.layers.modules import ACTIVATIONS

    return {} if name == "linear" else {"_activation": ACTIVATIONS[name.replace("_", "")]()}


def _slide(layer: Layer, in_shape: Shape) -> tuple[int, int]:
    """The height and width that are left once the layer's window has slid over maps of `in_shape`."""
    down, across = layer.window(0), layer.window(1)
    height, width = down.positions(in_shape[1]), across.positions(in_shape[2])
    if min(height, width) < 1:
        raise ConfigError(
            f"the image shrinks to nothing: a {down.extent}x{across.extent} window does not fit the "
            f"{in_shape[1]}x{in_shape[2]} that is left. Raise data.size, use `padding: same`, or remove a pool."
        )
    return height, width


class Weighted(Layer):
    """A layer with weights, which may end in a norm and an activation."""

    activation: ActivationName | None = None
    """relu, unless it is named here or by an `activation` layer that follows."""
    batchnorm: bool = False
    """Normalise before the activation."""

    def _with_norm_and_activation(self, modules: Modules, in_shape: Shape) -> Modules:
        if self.batchnorm:
            modules["_norm"] = BatchNorm().modules(self.shape(in_shape))[""]
        return modules | _activation(self.activation or "relu")

    def _bias_parameters(self, width: int) -> int:
        return width * (2 if self.batchnorm else 1)  # BatchNorm's scale and shift take the place of the bias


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
        margin = 0 if isinstance(self.padding, str) else pair(self.padding)[axis]
        before, after = ((extent - 1) // 2, extent // 2) if self.padding == "same" else (margin, margin)
        return Window(extent, pair(self.stride)[axis], before, after)

    def shape(self, in_shape: Shape) -> Shape:
        spare = {"reflect": 1, "circular": 0}.get(self.padding_mode)  # these copy their padding from inside the map
        if spare is not None and any(self.window(axis).after > in_shape[1 + axis] - spare for axis in (0, 1)):
            raise ConfigError(f"{in_shape[1]}x{in_shape[2]} is too small for {self.padding_mode} padding. Use zeros.")
        return self.filters_and_groups(in_shape[0])[0], *_slide(self, in_shape)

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

    def window(self, axis: int) -> Window:
        return Window(pair(self.size)[axis], pair(self.stride or self.size)[axis])

    def shape(self, in_shape: Shape) -> Shape:
        return in_shape[0], *_slide(self, in_shape)

    def modules(self, in_shape: Shape) -> Modules:
        from cnncli.layers.modules import POOLS

        return {"": POOLS[self.type](pair(self.size), pair(self.stride or self.size))}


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

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        return in_shape[0] * self.units + self._bias_parameters(self.units), in_shape[0] * self.units

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return self._with_norm_and_activation(
            {"": nn.Linear(in_shape[0], self.units, bias=not self.batchnorm)}, in_shape
        )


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

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        return 2 * in_shape[0], 0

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

    def plan(self, name: str, in_shape: Shape, chain: Chain) -> LayerPlan:
        body = chain(self.layers, in_shape, "layers")
        shape = body[-1].out_shape
        if len(in_shape) != len(shape):
            raise ConfigError("a residual cannot flatten its input. Move flatten or global_pool after it.")
        shortcut = [] if shape == in_shape else [self._projection(body).plan("projection", in_shape, chain)]
        if shortcut and shortcut[0].out_shape != shape:
            raise ConfigError(
                f"a residual adds its {'x'.join(map(str, in_shape))} input to its {'x'.join(map(str, shape))} "
                "output, and no stride links the two. Give its convolutions `padding: same`."
            )
        return LayerPlan.of_container(name, self, in_shape, shape, body=body, shortcut=shortcut)

    def _projection(self, body: list[LayerPlan]) -> Layer:
        """The cheapest layer that could take the input to the shape of the body's output."""
        (width, *sides), normed = body[-1].out_shape, any(plan.has_norm for plan in body)
        if not sides:
            return Dense.model_construct(units=width, activation="linear", batchnorm=normed)
        stride = window_of(body, 0).jump, window_of(body, 1).jump
        return Conv.model_construct(filters=width, kernel=1, stride=stride, activation="linear", batchnorm=normed)

    def build(self, plan: LayerPlan) -> Modules:
        from cnncli.layers import build, modules

        return {"": modules.Residual(*map(build.sequential, plan.paths.values()))}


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
