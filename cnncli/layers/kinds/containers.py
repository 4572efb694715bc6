"""Layers that hold other layers."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, field_validator

from cnncli.layers.base import AnyLayer, Chain, Layer, LayerPlan, Modules, Shape, shape_text, window_of
from cnncli.layers.kinds.basic import Dense
from cnncli.layers.kinds.convolutions import Conv
from cnncli.layers.options import ConfigError


class Residual(Layer):
    """Adds its input to the output of its layers, through a 1x1 convolution where their shapes differ.

    An `activation` layer after it replaces the relu of its last conv or dense, as in ResNet.
    """

    key, main = "residual", "layers"

    layers: list[AnyLayer] = Field(min_length=1)
    """The layers that the input skips."""

    def children(self) -> Sequence[Layer]:
        return self.layers

    def describe(self) -> str:
        return "add"

    def plan(self, name: str, in_shape: Shape, chain: Chain) -> LayerPlan:
        body = chain(self.layers, in_shape, "layers")
        shape = body[-1].out_shape
        if len(in_shape) != len(shape):
            raise ConfigError("a residual cannot flatten its input. Move flatten or global_pool after it.")
        shortcut = [] if shape == in_shape else [self._projection(body).plan("projection", in_shape, chain)]
        if shortcut and shortcut[0].out_shape != shape:
            raise ConfigError(
                f"a residual adds its {shape_text(in_shape)} input to its {shape_text(shape)} "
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


class Branches(Layer):
    """Gives its input to several lists of layers side by side, and joins their outputs along the channels.

    An empty list is the input itself, as in DenseNet.
    """

    key, main = "branches", "paths"

    paths: list[list[AnyLayer]] = Field(min_length=1, max_length=64)
    """A list of layers for each branch. All must end in maps of one size, or all in vectors."""

    @field_validator("paths", mode="before")
    @classmethod
    def _each_is_a_list(cls, written: Any) -> Any:
        for index, path in enumerate(written if isinstance(written, list) else ()):
            if not isinstance(path, list | tuple):
                raise ConfigError(
                    "a branch is a list of layers, such as `- [conv: 8]`, or `- []` for the input.", index
                )
        return written

    def children(self) -> Sequence[Layer]:
        return [layer for path in self.paths for layer in path]

    def describe(self) -> str:
        return "concatenate"

    def written(self, keep_modules: bool = False) -> Any:
        return {self.key: [[layer.written(keep_modules) for layer in path] for path in self.paths]}

    def plan(self, name: str, in_shape: Shape, chain: Chain) -> LayerPlan:
        paths = [chain(path, in_shape, "paths", index) for index, path in enumerate(self.paths)]
        shapes = [path[-1].out_shape if path else in_shape for path in paths]
        if len({shape[1:] for shape in shapes}) > 1:
            same_rank = len(set(map(len, shapes))) == 1
            raise ConfigError(
                f"the branches give {', '.join(map(shape_text, shapes))}, which cannot be joined along the channels. "
                + (
                    "Give their convs and pools `padding: same` and equal strides."
                    if same_rank
                    else "Flatten all or none."
                )
            )
        joined = sum(shape[0] for shape in shapes), *shapes[0][1:]
        named = {f"branch{number}": path for number, path in enumerate(paths, 1)}
        return LayerPlan.of_container(name, self, in_shape, joined, **named)

    def build(self, plan: LayerPlan) -> Modules:
        from cnncli.layers import build, modules

        return {"": modules.Branches({name: build.sequential(path) for name, path in plan.paths.items()})}


class Repeat(Layer):
    """Its layers several times over, each time with weights of their own."""

    key = "repeat"

    times: int = Field(ge=1, le=1000)
    """How often."""
    layers: list[AnyLayer] = Field(min_length=1)
    """The layers to repeat."""

    def children(self) -> Sequence[Layer]:
        return self.layers
