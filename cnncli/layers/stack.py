"""From a list of layers to plans with every shape known, or to the mistake that prevents them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from cnncli.layers import kinds
from cnncli.layers.base import Layer, LayerPlan, Shape
from cnncli.layers.kinds.basic import MAX_WIDTH
from cnncli.layers.options import ConfigError, Location
from cnncli.runtime.errors import UserError
from cnncli.runtime.task import Task

MAX_LAYERS = 2000

_TRAILING = kinds.Activation | kinds.BatchNorm | kinds.LayerNorm | kinds.Dropout

Measure = Callable[[kinds.Pretrained, Shape, bool], LayerPlan]  # (backbone, input shape, whether maps are wanted)


def backbone_of(layers: Sequence[Layer]) -> kinds.Pretrained | None:
    return layers[0] if layers and isinstance(layers[0], kinds.Pretrained) else None


def user_modules(layers: Sequence[Layer]) -> list[kinds.UserModule]:
    """The `module` layers among `layers`, at any depth. To plan or build one is to run the code that it names."""
    own = [layer for layer in layers if isinstance(layer, kinds.UserModule)]
    return own + [found for layer in layers for found in user_modules(layer.children())]


def _placeholder(layer: Layer, in_shape: Shape, maps: bool) -> LayerPlan:
    """Stands for a layer whose output is not known yet, with one so large that any later layer fits."""
    channels = 720_720 * 1024  # divisible by any likely number of groups
    return LayerPlan("", layer, in_shape, (channels, 4096, 4096) if maps else (channels,), 0, 0)


def check(layers: Sequence[Layer], in_shape: Shape) -> list[LayerPlan]:
    """The plans of `layers` up to the output, for images of `in_shape`.

    It reads no data, loads no backbone and imports no user's module, so shapes after those are made up.
    """
    return _Checker(_placeholder).hidden(layers, in_shape)


def plan(layers: Sequence[Layer], in_shape: Shape, task: Task, measure: Measure = _placeholder) -> list[LayerPlan]:
    """The plans of `layers`, from images of `in_shape` to the logits that `task` needs. `measure` plans a backbone."""
    if len(task.classes) > MAX_WIDTH:
        raise UserError(f"{len(task.classes):,} classes are past the limit of {MAX_WIDTH:,}.")
    try:
        units = task.output_units(layers[-1].type if isinstance(layers[-1], kinds.Output) else "auto")
    except UserError as error:
        raise ConfigError(str(error), "model", len(layers) - 1) from None
    plans = _Planner(measure).hidden(layers, in_shape)
    features = plans[-1].out_shape
    if not isinstance(layers[-1], kinds.Output):
        if isinstance(layers[-1], kinds.UserModule) and features == (units,):  # it scores the classes itself
            layers[-1].check_gives_logits(plans[-1].in_shape, ("model", len(layers) - 1))
            return [*plans, LayerPlan("output", kinds.Output(), features, features, 0, 0)]
        last = next((p.layer for p in reversed(plans) if not isinstance(p.layer, _TRAILING)), None)
        if isinstance(last, kinds.Dense) and last.units in (1, len(task.classes)):
            raise ConfigError(
                f"the stack ends in `dense: {last.units}`, but the layer that scores the classes is added "
                f"for you. Replace it with `output: {'sigmoid' if last.units == 1 else 'softmax'}`.",
                "model",
                max(index for index, layer in enumerate(layers) if not isinstance(layer, _TRAILING)),
            )
    output = kinds.Dense(units=units, activation="linear")
    return [*plans, LayerPlan("output", output, features, (units,), *output.costs(features))]


def walk(plans: Iterable[LayerPlan]) -> Iterator[LayerPlan]:
    """Each of `plans`, and after a container all that it holds."""
    for plan in plans:
        yield plan
        yield from walk(inner for path in plan.paths.values() for inner in path)


class _Planner:
    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.names: Counter[str] = Counter()
        self.unrolled = 0

    def hidden(self, layers: Sequence[Layer], in_shape: Shape) -> list[LayerPlan]:
        """The plans of all but the output layer."""
        hidden = layers[:-1] if isinstance(layers[-1], kinds.Output) else layers
        plans = self._chain(("model",), (), hidden, in_shape)
        if len(plans[-1].out_shape if plans else in_shape) != 1:
            message = "the output needs a vector. Add `flatten` or `global_pool` before it."
            raise ConfigError(message, "model", len(layers) - 1)
        return plans

    def _unroll(self, layers: Sequence[Layer], parent: Location) -> Iterator[tuple[Location, Layer]]:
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

    def _chain(
        self, parent: Location, after: Sequence[Layer], layers: Sequence[Layer], in_shape: Shape, *keys: str | int
    ) -> list[LayerPlan]:
        """Plan `layers`, which the config has at `parent` and `keys`. `after` are those that follow their container."""
        located, plans = list(self._unroll(layers, (*parent, *keys))), []
        for index, (location, layer) in enumerate(located):
            following = [*(later for _, later in located[index + 1 :]), *after]
            try:
                plans.append(self._plan(layer, location, in_shape, following))
            except ConfigError as error:
                raise ConfigError(str(error), *(error.location or location)) from None
            in_shape = plans[-1].out_shape
        return plans

    def _plan(self, layer: Layer, location: Location, in_shape: Shape, following: Sequence[Layer]) -> LayerPlan:
        _check_place(layer, location, in_shape)
        if isinstance(layer, kinds.Pretrained):
            return self.measure(layer, in_shape, _wants_maps(following))
        if isinstance(layer, kinds.Weighted) and layer.activation is None and _starts_with_activation(following):
            layer = layer.model_copy(update={"activation": "linear"})
        self.names[layer.key] += 1
        name = f"{layer.key}{self.names[layer.key]}"
        return layer.plan(name, in_shape, partial(self._chain, (*location, layer.key), following))


class _Checker(_Planner):
    """Finds the mistakes that show without a backbone's or a user's module's real shapes."""

    is_guessing = False

    def _plan(self, layer: Layer, location: Location, in_shape: Shape, following: Sequence[Layer]) -> LayerPlan:
        # Whether a container's paths fit together can depend on exact sizes, so made-up ones must not decide it.
        if user_modules([layer]) or (self.is_guessing and layer.children()):
            self.is_guessing = True
            return _placeholder(layer, in_shape, _wants_maps(following))
        self.is_guessing |= isinstance(layer, kinds.Pretrained)
        return super()._plan(layer, location, in_shape, following)


def _wants_maps(layers: Sequence[Layer]) -> bool:
    """Whether the first of `layers` that takes only maps or only a vector takes maps."""

    def needs(layers: Sequence[Layer]) -> Iterator[str]:
        for layer in layers:
            yield from needs(layer.children()) if layer.takes == "either" else [layer.takes]

    return next(needs(layers), "vector") == "maps"


def _check_place(layer: Layer, location: Location, in_shape: Shape) -> None:
    if isinstance(layer, kinds.Pretrained) and location != ("model", 0):
        raise ConfigError("a pretrained backbone must be the first layer.")
    if isinstance(layer, kinds.Output):
        raise ConfigError("`output` must be the last layer.")
    if layer.takes == "maps" and len(in_shape) != 3 and not isinstance(layer, kinds.Flatten):
        raise ConfigError(f"{layer.key} needs maps, but they were flattened. Move it before flatten or global_pool.")
    if layer.takes == "vector" and len(in_shape) != 1:
        raise ConfigError(f"{layer.key} needs a vector. Add `flatten` or `global_pool` before it.")
    if isinstance(layer, kinds.Whiten) and location != ("model", 0):
        raise ConfigError("`whiten` is fitted to the images, so it must be the first layer.")


def _starts_with_activation(layers: Sequence[Layer]) -> bool:
    """Textbooks write conv, batchnorm, activation: there the activation replaces the conv's default relu."""
    passed = kinds.BatchNorm | kinds.LayerNorm | kinds.SqueezeExcite | kinds.Pool | kinds.Dropout
    return isinstance(next((layer for layer in layers if not isinstance(layer, passed)), None), kinds.Activation)
