"""From a file or a mapping, and any overrides, to a checked Config; and back to YAML."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from cnncli.config.data.reading import anchor_paths
from cnncli.config.document import MAX_BYTES, Document, parse
from cnncli.config.in_memory import IN_MEMORY_KEYS, is_in_memory, plain_copy
from cnncli.config.schema import SECTIONS, Config, Settings
from cnncli.config.values import absolute
from cnncli.layers.base import LAYERS, first_error
from cnncli.layers.kinds.user_module import anchor_modules
from cnncli.layers.options import ConfigError, Location
from cnncli.runtime.errors import UserError
from cnncli.support.outputs import protect

DataSource = str | os.PathLike[str] | Sequence[Any] | Iterable[Any]  # paths, (images, labels) or a torch Dataset
ConfigSource = Mapping[str, Any] | Config | DataSource
Overrides = Iterable[str] | Mapping[str, Any]
_Kind = TypeVar("_Kind", bound=Settings)


def is_config(source: ConfigSource) -> bool:
    """Whether this is a config, rather than the data itself."""
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in (".yaml", ".yml", ".json")
    return isinstance(source, Mapping | Config)


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    return validate(read(source, parse_overrides(overrides)))


def read(source: ConfigSource, changes: Mapping[str, Any]) -> Document:
    """The settings as written, with the parsed overrides applied and paths made absolute."""
    folder = Path.cwd()
    if isinstance(source, Config):
        layers = [layer.written(keep_modules=True) for layer in source.model]
        document = Document("config", to_values(source) | {"model": layers})
    elif isinstance(source, Mapping):
        document = Document("config", plain_copy(source))
    else:
        assert isinstance(source, str | os.PathLike)
        try:
            with open(source, "rb") as file:
                document = parse(file.read(MAX_BYTES + 1), str(source))
        except OSError as error:
            raise UserError(f"Cannot read the config {source}: {error.strerror}.") from None
        protect([source])
        document.file, folder = Path(source), Path(source).absolute().parent
    if not isinstance(document.values, dict):
        raise UserError(f"{document.name}:1: expected the sections `data:` and `model:`.")
    return override(document, changes, folder)


def override(document: Document, changes: Mapping[str, Any], folder: Path | None = None) -> Document:
    """Apply overrides. Paths in them start from the current folder, and those in the document from `folder`."""
    _set_aside_in_memory(document)
    _anchor_paths(document.values, folder or Path.cwd())
    for key, value in changes.items():
        _set(document, key, plain_copy(value))
    _set_aside_in_memory(document)
    _anchor_paths(document.values, Path.cwd())
    return document


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    values = {}
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"--set {text}: expected key=value, such as train.epochs=5.")
        is_yaml = value.startswith(("[", "{", "'", '"')) or value in ("", "null", "~")
        values[key.strip()] = parse(value, f"--set {key}").values if is_yaml else value
    return values


def with_defaults(document: Document, defaults: Mapping[str, Any]) -> Document:
    """The document, with these values for the sections and keys that it lacks."""
    given = document.values
    merged = {
        name: (own := given.get(name) or {}) | keys | own if isinstance(keys, dict) else keys
        for name, keys in defaults.items()
    }
    return replace(document, values=given | merged)


def backbone_named(changes: Mapping[str, Any]) -> str | None:
    """The backbone that these overrides name, in whichever of their forms."""
    named = re.compile(r"model\.0\.pretrained(\.name)?")
    return next((str(name) for key, name in flattened(dict(changes)).items() if named.fullmatch(key)), None)


def validate(document: Document) -> Config:
    return validate_as(Config, document)


def validate_as(kind: type[_Kind], document: Document) -> _Kind:
    with locating(document):
        try:
            return kind.model_validate(document.values)
        except ValidationError as error:
            raise first_error(error) from None


@contextmanager
def locating(document: Document) -> Iterator[None]:
    """Turn a `ConfigError` into one that names its file, line and key."""
    try:
        yield
    except ConfigError as error:
        parts = document.origin(error.location), ".".join(map(str, error.location)), str(error)
        raise UserError(": ".join(filter(None, parts))) from None


def to_values(config: Config) -> dict[str, Any]:
    dumped = config.model_dump(mode="json", exclude_none=True)
    values = {name: dumped[name] for name in SECTIONS if name in dumped}
    return values | {"augment": config.augment.model_dump(mode="json", exclude_defaults=True)}


def to_yaml(config: Config) -> str:
    return "\n".join(
        yaml.safe_dump(
            {name: section},
            sort_keys=False,
            allow_unicode=True,
            width=200,
            default_flow_style=None if name == "model" else False,
        )
        for name, section in to_values(config).items()
    )


def flattened(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that `--set` takes."""
    if isinstance(values, list) and re.search(r"(model|layers|branches(\.\d+)?)\.$", prefix):
        values = dict(enumerate(values))
    if not isinstance(values, dict):
        return {prefix[:-1]: values}
    return {k: v for key, value in values.items() for k, v in flattened(value, f"{prefix}{key}.").items()}


def _set(document: Document, dotted: str, value: Any) -> None:
    words, node = dotted.split("."), document.values
    location: Location = ()
    while len(words) > 1:
        key = _key(node, words.pop(0), location, dotted)
        location = (*location, key)
        inner, is_indexed = node[key] if isinstance(node, list) else node.get(key), words[0].isdecimal()
        node[key] = node = inner if is_indexed and isinstance(inner, list) else _long_form(inner, location)
        if is_indexed and key in LAYERS and isinstance(node, dict) and (main := LAYERS[key].main) in node:
            words.insert(0, str(main))  # `residual.1` is short for `residual.layers.1`
    key = _key(node, words[0], location, dotted)
    node[key], location = value, (*location, key)
    document.origins = {at: line for at, line in document.origins.items() if at[: len(location)] != location}
    for length in range(1, len(location)):
        document.origins.setdefault(location[:length], "--set")
    document.origins[location] = "--set"


def _key(node: Any, word: str, location: Location, dotted: str) -> Any:
    where = ".".join(map(str, location))
    if isinstance(node, list):
        if not word.isdecimal() or int(word) >= len(node):
            raise UserError(f"--set {dotted}: {where} has the items 0 to {len(node) - 1}, not {word!r}.")
        return int(word)
    if not isinstance(node, dict):
        raise UserError(f"--set {dotted}: {where} is one value, and has no {word!r}.")
    if location and isinstance(location[-1], int) and word not in node:
        raise UserError(f"--set {dotted}: {where} is a {next(iter(node), 'missing')} layer, not {word!r}.")
    return word


def _long_form(value: Any, location: Location) -> Any:
    """`flatten` as `{flatten: {}}`, and the 64 of `conv: 64` as `{filters: 64}`, so that a key can be added."""
    if isinstance(location[-1], int):
        return {value: {}} if isinstance(value, str) else value
    if value is None:
        return {}
    kind = LAYERS.get(str(location[-1])) if location[0] == "model" else None
    return {kind.main: value} if kind and kind.main and not isinstance(value, dict) else value


def _set_aside_in_memory(document: Document) -> None:
    data = document.values.get("data")
    for key, split in IN_MEMORY_KEYS.items() if isinstance(data, dict) else ():
        if is_in_memory(data.get(key)):
            document.in_memory[split] = data.pop(key)


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    data, layers = values.get("data"), values.get("model")
    if isinstance(data, dict):
        anchor_paths(data, folder)
    anchor_modules(layers, folder)
    first = layers[0] if isinstance(layers, list) and layers and isinstance(layers[0], dict) else {}
    for section, key in (
        (values.get("train"), "start_from"),
        (values.get("train"), "teacher"),
        (first.get("pretrained"), "weights"),
    ):
        if isinstance(section, dict) and key in section:
            section[key] = absolute(section[key], folder)
