"""Dense layers, activations, norms, dropout and the output."""

from typing import Annotated, Literal

from pydantic import Field

from cnncli.layers.base import ActivationName, Layer, Modules, Shape
from cnncli.layers.options import ConfigError

MAX_WIDTH = 1_000_000

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


def _activation(name: str) -> Modules:
    from cnncli.layers.modules import ACTIVATIONS

    return {} if name == "linear" else {"_activation": ACTIVATIONS[name.replace("_", "")]()}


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

    def _caption(self, *parts: str) -> str:
        activation = "" if self.activation == "linear" else self.activation or "relu"
        return ", ".join(filter(None, [*parts, " + ".join(filter(None, ["BN" * self.batchnorm, activation]))]))

    def _bias_parameters(self, width: int) -> int:
        return width * (2 if self.batchnorm else 1)  # BatchNorm's scale and shift take the place of the bias


class Dense(Weighted):
    """Connects every input to every unit."""

    key, main, takes = "dense", "units", "vector"

    units: Width
    """How many values come out."""

    def shape(self, in_shape: Shape) -> Shape:
        return (self.units,)

    def describe(self) -> str:
        return self._caption("dense")

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        return in_shape[0] * self.units + self._bias_parameters(self.units), in_shape[0] * self.units

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return self._with_norm_and_activation(
            {"": nn.Linear(in_shape[0], self.units, bias=not self.batchnorm)}, in_shape
        )


class Activation(Layer):
    """A non-linearity. After a conv or dense (also past a norm, pool or dropout) it replaces their relu."""

    key, main = "activation", "type"

    type: ActivationName = "relu"
    """Which function."""

    def describe(self) -> str:
        return self.type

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


class LayerNorm(Layer):
    """Standardises a vector, or the channels at each position of the maps, then scales and shifts them."""

    key = "layernorm"

    def shape(self, in_shape: Shape) -> Shape:
        if in_shape[0] == 1:
            raise ConfigError("layernorm of a single channel is a constant. Put it after a conv or dense.")
        return in_shape

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        return 2 * in_shape[0], 0

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        from cnncli.layers.modules import ChannelNorm

        return {"": (ChannelNorm if len(in_shape) == 3 else nn.LayerNorm)(in_shape[0])}


class Dropout(Layer):
    """Zeroes values at random during training, against overfitting."""

    key, main = "dropout", "rate"

    rate: float = Field(default=0.5, ge=0, lt=1)
    """The share of values that are zeroed."""

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return {"": nn.Dropout(self.rate)}


class Output(Layer):
    """The last layer, sized from the data. It is added if the stack does not name it."""

    key, main, takes = "output", "type", "vector"

    type: Literal["auto", "softmax", "sigmoid"] = "auto"
    """sigmoid is one logistic unit for two classes, or one for each label; auto follows the data."""

    def modules(self, in_shape: Shape) -> Modules:
        from torch import nn

        return {"": nn.Identity()}  # it is planned as a `Dense`, unless a user's module gives the logits itself
