"""What every layer provides, and the ways in which one may be written."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import PlainSerializer, PlainValidator, ValidationError, WithJsonSchema

from cnncli.layers.options import ConfigError, Options
from cnncli.runtime.errors import suggest

if TYPE_CHECKING:
    from torch import nn

Shape = tuple[int, ...]  # (channels, height, width), or (features,) once flattened
Chain = Callable[..., list["LayerPlan"]]  # plans (layers, their input shape, *the keys that lead to them in the config)
Modules = dict[str, "nn.Module"]  # by the suffix that each adds to its layer's name: "", "_norm", ...

ActivationName = Literal["relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "gelu", "silu", "hardswish", "linear"]

_SOFTMAX = "softmax belongs only in the last layer, as `output: softmax`, which is sized from the data."

LAYERS: dict[str, type["Layer"]] = {}


@dataclass(frozen=True)
class Window:
    """A receptive field along one axis, in pixels of the input."""

    extent: int = 1  # how many pixels one output value sees
    jump: int = 1  # the distance between neighbouring output values
    before: int = 0  # padding
    after: int = 0

    @property
    def centre(self) -> float:
        """Where the first output value lies."""
        return self.extent / 2 - self.before

    def positions(self, side: int) -> int:
        return (self.before + side + self.after - self.extent) // self.jump + 1

    def then(self, later: "Window") -> "Window":
        """The window of this layer and a `later` one together."""
        before, after = self.before + later.before * self.jump, self.after + later.after * self.jump
        return Window(self.extent + (later.extent - 1) * self.jump, self.jump * later.jump, before, after)


@dataclass(frozen=True)
class LayerPlan:
    name: str  # also names its modules, so it is part of the stored format
    layer: "Layer"
    in_shape: Shape
    out_shape: Shape
    parameters: int  # with those of its paths
    multiply_adds: int
    paths: Mapping[str, Sequence["LayerPlan"]] = field(default_factory=dict, hash=False)  # a container's layers

    @classmethod
    def of_container(cls, name: str, layer: "Layer", in_shape: Shape, out_shape: Shape, **paths: list[Self]) -> Self:
        inner = [plan for path in paths.values() for plan in path]
        costs = sum(plan.parameters for plan in inner), sum(plan.multiply_adds for plan in inner)
        return cls(name, layer, in_shape, out_shape, *costs, paths)

    @property
    def has_norm(self) -> bool:
        return getattr(self.layer, "batchnorm", self.layer.key == "batchnorm")

    def window(self, axis: int) -> Window:
        """Its receptive field down (`axis` 0) or across (1). A container's is that of its widest path."""
        windows = [window_of(path, axis) for path in self.paths.values()]
        return max(windows, key=lambda window: window.extent, default=self.layer.window(axis))


def shape_text(shape: Sequence[int]) -> str:
    """A `shape` such as 32x8x8."""
    return "x".join(map(str, shape))


def window_of(plans: Iterable[LayerPlan], axis: int) -> Window:
    """The receptive field, along `axis`, of `plans` that run one after another."""
    return reduce(Window.then, (plan.window(axis) for plan in plans), Window())


class Layer(Options):
    """A layer's options, shape rule and modules. Defining a subclass with a `key` makes it usable in YAML."""

    key: ClassVar[str]
    main: ClassVar[str | None] = None  # the option that a bare value sets
    takes: ClassVar[Literal["maps", "vector", "either"]] = "either"
    is_local: ClassVar[bool] = True  # whether an output value depends only on what lies in its `window`

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if "key" in vars(cls):
            LAYERS[cls.key] = cls

    def plan(self, name: str, in_shape: Shape, chain: Chain) -> LayerPlan:
        """A container overrides this, and plans its own layers with `chain`."""
        return LayerPlan(name, self, in_shape, self.shape(in_shape), *self.costs(in_shape))

    def build(self, plan: LayerPlan) -> Modules:
        return self.modules(plan.in_shape)

    def shape(self, in_shape: Shape) -> Shape:
        return in_shape

    def modules(self, in_shape: Shape) -> Modules:
        raise NotImplementedError

    def costs(self, in_shape: Shape) -> tuple[int, int]:
        return 0, 0  # parameters, and multiply-adds for one image

    def window(self, axis: int) -> Window:
        return Window()

    def children(self) -> Sequence["Layer"]:
        """The layers that a container holds."""
        return ()

    def describe(self) -> str:
        """A caption for drawings, in short parts with commas between them."""
        return self.key.replace("_", " ")

    def written(self, keep_modules: bool = False) -> Any:
        """The layer as a config has it, in JSON's types. With `keep_modules`, an `nn.Module` stays what it is."""
        options = self.model_dump(mode="python" if keep_modules else "json", exclude_none=True)
        return {self.key: options} if options else self.key


def parse_layer(written: Any) -> Layer:
    """A layer from `name`, `{name: main option}`, `{name: {options}}` or an `nn.Module`. It imports nothing."""
    if isinstance(written, Layer):
        return written
    if is_torch_module(written):
        written = {"module": written}
    if isinstance(written, str):
        written = {written: None}
    if not isinstance(written, dict) or not written:
        raise ConfigError("expected a layer, such as `conv: 32` or `flatten`.")
    (key, options), *others = written.items()
    if key not in LAYERS:
        advice = _SOFTMAX if key == "softmax" else suggest(str(key), LAYERS)
        if key in get_args(ActivationName):
            advice = f"Write it as `activation: {key}`."
        raise ConfigError(f"unknown layer {key!r}. {advice}")
    kind = LAYERS[key]
    if others:
        fix = f"Indent it further, under `{key}:`" if others[0][0] in kind.model_fields else "Start it with `- `"
        raise ConfigError(f"{others[0][0]!r} stands beside {key!r} in one list item. {fix}.", others[0][0])
    if options is not None and not isinstance(options, dict):
        if kind.main is None:
            form = f"{key}: {{{', '.join(f'{name}: ...' for name in kind.model_fields)}}}" if kind.model_fields else key
            raise ConfigError(f"{key} takes no bare value. Write `- {form}`.", key)
        options = {kind.main: options}
    try:
        return kind.model_validate(options)
    except ValidationError as error:
        raise first_error(error, key) from None


def is_torch_module(value: object) -> bool:
    """Whether `value` is an `nn.Module`. It cannot be one unless torch is loaded, so torch is not imported."""
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def first_error(error: ValidationError, *prefix: str) -> ConfigError:
    """Pydantic's first complaint, in the product's words."""
    found = error.errors()[0]
    location, cause = (*prefix, *found["loc"]), found.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return ConfigError(str(cause), *location, *cause.location)
    if found["type"] == "missing":
        return ConfigError(f"`{location[-1]}` is required.", *location[:-1])
    if found["input"] == "softmax":
        return ConfigError(_SOFTMAX, *location)
    if found["type"] == "literal_error":
        choices = found["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return ConfigError(f"{found['input']!r} is not allowed. {suggest(str(found['input']), choices)}", *location)
    wanted = found["msg"].split(", unable")[0].replace("Input should", "should")
    if found["type"] == "model_type":
        wanted = "should hold `key: value` lines"
    return ConfigError(f"{wanted}, not {found['input']!r}.", *location)


ANY_LAYER_SCHEMA = {"title": "any layer"}  # a stand-in, which the config's JSON Schema replaces

AnyLayer = Annotated[
    Layer,
    PlainValidator(parse_layer),
    PlainSerializer(lambda layer, info: layer.written(keep_modules=info.mode == "python")),
    WithJsonSchema(ANY_LAYER_SCHEMA),
]
