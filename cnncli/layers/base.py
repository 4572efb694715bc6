"""What every layer provides, and the ways in which one may be written."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import PlainSerializer, PlainValidator, ValidationError, WithJsonSchema

from cnncli.layers.options import ConfigError, Options
from cnncli.runtime.errors import suggest

if TYPE_CHECKING:
    from torch import nn

Shape = tuple[int, ...]  # (channels, height, width), or (features,) once flattened
Window = tuple[tuple[int, int], tuple[int, int]]  # extent and stride, each as (height, width)
Modules = dict[str, "nn.Module"]  # by the suffix that each adds to its layer's name

ActivationName = Literal["relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "linear"]

_SOFTMAX = "softmax belongs only in the last layer, as `output: softmax`, which is sized from the data."

LAYERS: dict[str, type["Layer"]] = {}


class Layer(Options):
    """A layer's options, shape rule and modules. Defining a subclass with a `key` makes it usable in YAML."""

    key: ClassVar[str]
    main: ClassVar[str | None] = None  # the option that a bare value sets
    takes: ClassVar[Literal["maps", "vector", "either"]] = "either"

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if "key" in vars(cls):
            LAYERS[cls.key] = cls

    def shape(self, in_shape: Shape) -> Shape:
        return in_shape

    def modules(self, in_shape: Shape) -> Modules:
        raise NotImplementedError

    def parameters(self, in_shape: Shape) -> int:
        return 0

    def multiply_adds(self, in_shape: Shape) -> int:
        return 0

    def window(self, in_shape: Shape) -> Window:
        """How much of its input one output sees."""
        return (1, 1), (1, 1)

    def written(self) -> Any:
        options = self.model_dump(mode="json", exclude_none=True)
        return {self.key: options} if options else self.key


def parse_layer(written: Any) -> Layer:
    """A layer from `name`, `{name: main option}` or `{name: {options}}`."""
    if isinstance(written, Layer):
        return written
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
    PlainSerializer(lambda layer: layer.written()),
    WithJsonSchema(ANY_LAYER_SCHEMA),
]
