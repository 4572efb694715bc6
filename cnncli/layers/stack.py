"""From a list of layers to a plan with every shape known, or to the mistake that prevents one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from cnncli.layers import kinds
from cnncli.layers.base import Layer, Shape
from cnncli.layers.options import ConfigError, Location

MAX_LAYERS = 2000

_TRAILING = kinds.Activation | kinds.BatchNorm | kinds.Dropout


@dataclass(frozen=True)
class LayerPlan:
    """A layer in its place. A residual's own layers are its `body` and its `shortcut`."""

    name: str
    layer: Layer
    in_shape: Shape
    out_shape: Shape
    parameters: int
    multiply_adds: int
    body: tuple["LayerPlan", ...] = ()
    shortcut: tuple["LayerPlan", ...] = ()

    @property
    def has_norm(self) -> bool:
        return getattr(self.layer, "batchnorm", isinstance(self.layer, kinds.BatchNorm))


# Measures a backbone: (layer, input shape, whether maps are wanted) to its step.
Measure = Callable[[kinds.Pretrained, Shape, bool], LayerPlan]
_Placed = tuple[Location, Layer]


def backbone_of(layers: Sequence[Layer]) -> kinds.Pretrained | None:
    return layers[0] if layers and isinstance(layers[0], kinds.Pretrained) else None


def output_units(layers: Sequence[Layer], classes: int, multi_label: bool) -> int:
    kind = layers[-1].type if isinstance(layers[-1], kinds.Output) else "auto"
    location = ("model", len(layers) - 1)
    if multi_label and kind == "softmax":
        raise ConfigError("softmax picks one class, but the data is multi-label. Use `output: sigmoid`.", *location)
    if multi_label or kind != "sigmoid":
        return classes
    if classes > 2:
        raise ConfigError(
            f"sigmoid suits two classes or multi-label data, and there are {classes} classes. "
            "Use `output: softmax`, or set `data.task: multi`.",
            *location,
        )
    return 1


def _roomy(layer: kinds.Pretrained, in_shape: Shape, maps: bool) -> LayerPlan:
    """A stand-in for a backbone that is not loaded, which any later layer fits."""
    channels = 720_720 * 1024  # divisible by any likely number of groups
    return LayerPlan("", layer, in_shape, (channels, 4096, 4096) if maps else (channels,), 0, 0)


def check(layers: Sequence[Layer], in_shape: Shape) -> list[LayerPlan]:
    """The hidden steps, or what is wrong with them, before the data is read or a backbone is loaded."""
    return _Planner(_roomy).hidden(layers, in_shape)


def plan(
    layers: Sequence[Layer], in_shape: Shape, classes: int, multi_label: bool, measure: Measure = _roomy
) -> list[LayerPlan]:
    """The steps from an image shaped (channels, height, width) to the output's logits."""
    units = output_units(layers, classes, multi_label)
    steps = _Planner(measure).hidden(layers, in_shape)
    if not isinstance(layers[-1], kinds.Output):
        last = next((s for s in reversed(steps) if not isinstance(s.layer, _TRAILING)), None)
        if last and isinstance(last.layer, kinds.Dense) and last.layer.units in (1, classes):
            raise ConfigError(
                f"the stack ends in `dense: {last.layer.units}`, but the layer that scores the classes is added "
                f"for you. Replace it with `output: {'sigmoid' if last.layer.units == 1 else 'softmax'}`.",
                "model",
                max(index for index, layer in enumerate(layers) if not isinstance(layer, _TRAILING)),
            )
    output = kinds.Dense(units=units, activation="linear")
    return [*steps, _step("output", output, steps[-1].out_shape)]


def walk(steps: Sequence[LayerPlan]) -> Iterator[LayerPlan]:
    for step in steps:
        yield step
        yield from walk(step.body + step.shortcut)


def _step(name: str, layer: Layer, in_shape: Shape) -> LayerPlan:
    return LayerPlan(
        name, layer, in_shape, layer.shape(in_shape), layer.parameters(in_shape), layer.multiply_adds(in_shape)
    )


class _Planner:
    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.names: Counter[str] = Counter()
        self.unrolled = 0

    def hidden(self, layers: Sequence[Layer], in_shape: Shape) -> list[LayerPlan]:
        """The steps before the output layer."""
        last = ("model", len(layers) - 1)
        placed = list(self._unroll(layers[:-1] if isinstance(layers[-1], kinds.Output) else layers, ("model",)))
        steps = []
        if backbone := backbone_of(layers):
            placed = placed[1:]
            needs = (layer.takes for _, layer in _leaves(placed) if layer.takes != "either")
            steps.append(self.measure(backbone, in_shape, next(needs, "vector") == "maps"))
            in_shape = steps[0].out_shape
        steps += self._chain(placed, in_shape)
        if len(steps[-1].out_shape if steps else in_shape) != 1:
            raise ConfigError("the output needs a vector. Add `flatten` or `global_pool` before it.", *last)
        return steps

    def _unroll(self, layers: Sequence[Layer], parent: Location) -> Iterator[_Placed]:
        for index, layer in enumerate(layers):
            location = (*parent, index)
            if isinstance(layer, kinds.Repeat):
                for _ in range(layer.times):
                    yield from self._unroll(layer.layers, (*location, "repeat", "layers"))
                continue
            self.unrolled += 1
            if self.unrolled > MAX_LAYERS:
                raise ConfigError(f"the stack is past the limit of {MAX_LAYERS:,} layers.", *location[:2])
            yield location, layer

    def _chain(self, placed: list[_Placed], in_shape: Shape, after: Sequence[_Placed] = ()) -> list[LayerPlan]:
        """`after` follows the residual that these layers are in: its activation, past the sum, is theirs."""
        steps = []
        for index, (location, layer) in enumerate(placed):
            following = [*placed[index + 1 :], *after]
            try:
                _check_place(layer, in_shape)
                if isinstance(layer, kinds.Whiten) and location != ("model", 0):
                    raise ConfigError("`whiten` is fitted to the images, so it must be the first layer.")
                if isinstance(layer, kinds.Weighted) and _is_replaced(layer, following):
                    layer = layer.model_copy(update={"activation": "linear"})
                self.names[layer.key] += 1
                name = f"{layer.key}{self.names[layer.key]}"
                if isinstance(layer, kinds.Residual):
                    steps.append(self._residual(name, layer, in_shape, location, following))
                else:
                    steps.append(_step(name, layer, in_shape))
            except ConfigError as error:
                raise ConfigError(str(error), *(error.location or location)) from None
            in_shape = steps[-1].out_shape
        return steps

    def _residual(
        self, name: str, layer: kinds.Residual, in_shape: Shape, location: Location, after: list[_Placed]
    ) -> LayerPlan:
        body = self._chain(list(self._unroll(layer.layers, (*location, "residual", "layers"))), in_shape, after)
        shape = body[-1].out_shape
        shortcut = () if shape == in_shape else (_step("projection", _projection(body), in_shape),)
        if shortcut and shortcut[0].out_shape != shape:
            raise ConfigError(
                f"a residual adds its {'x'.join(map(str, in_shape))} input to its {'x'.join(map(str, shape))} "
                "output, and no stride links the two. Give its convolutions `padding: same`."
            )
        inner = (*body, *shortcut)
        step = LayerPlan(name, layer, in_shape, shape, sum(s.parameters for s in inner), 0, tuple(body), shortcut)
        return replace(step, multiply_adds=sum(s.multiply_adds for s in inner))


def _leaves(placed: Sequence[_Placed]) -> Iterator[_Placed]:
    for location, layer in placed:
        if isinstance(layer, kinds.Residual | kinds.Repeat):
            yield from _leaves([(location, inner) for inner in layer.layers])
        else:
            yield location, layer


def _check_place(layer: Layer, in_shape: Shape) -> None:
    if isinstance(layer, kinds.Pretrained):
        raise ConfigError("a pretrained backbone must be the first layer.")
    if isinstance(layer, kinds.Output):
        raise ConfigError("`output` must be the last layer.")
    if layer.takes == "maps" and len(in_shape) != 3 and not isinstance(layer, kinds.Flatten):
        raise ConfigError(f"{layer.key} needs maps, but they were flattened. Move it before flatten or global_pool.")
    if layer.takes == "vector" and len(in_shape) != 1:
        raise ConfigError(f"{layer.key} needs a vector. Add `flatten` or `global_pool` before it.")


def _is_replaced(layer: kinds.Weighted, following: list[_Placed]) -> bool:
    """Whether an `activation` layer stands in for this layer's default one, as textbooks write it."""
    passed = kinds.BatchNorm | kinds.Pool | kinds.Dropout
    first = next((other for _, other in following if not isinstance(other, passed)), None)
    return layer.activation is None and isinstance(first, kinds.Activation)


def _projection(body: Sequence[LayerPlan]) -> Layer:
    """The cheapest layer that could take a residual's input to the shape of its output."""
    in_shape, shape = body[0].in_shape, body[-1].out_shape
    if len(in_shape) != len(shape):
        raise ConfigError("a residual cannot flatten its input. Move flatten or global_pool after it.")
    normed = any(step.has_norm for step in body)
    if len(shape) == 1:
        return kinds.Dense.model_construct(units=shape[0], activation="linear", batchnorm=normed)
    rows = columns = 1
    for step in walk(body):
        if step.name != "projection":
            _, stride = step.layer.window(step.in_shape)
            rows, columns = rows * stride[0], columns * stride[1]
    return kinds.Conv.model_construct(
        filters=shape[0], kernel=1, stride=(rows, columns), activation="linear", batchnorm=normed
    )
