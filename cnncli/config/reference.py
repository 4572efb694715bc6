"""The schema in its other forms: JSON Schema for editors, the reference page, and commented configs."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import yaml
from pydantic.json_schema import models_json_schema

from cnncli.config.schema import Augment, Config, Data, Sweep, Train
from cnncli.layers.base import ANY_LAYER_SCHEMA, LAYERS
from cnncli.layers.options import Options

_SECTIONS: dict[str, type[Options]] = {"data": Data, "augment": Augment, "train": Train, "sweep": Sweep}


def json_schema() -> dict[str, Any]:
    models: list[type[Options]] = [Config, *LAYERS.values()]
    definitions = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    forms = {}
    for key, kind in LAYERS.items():
        options = definitions[kind.__name__]
        bare = [options["properties"][kind.main]] if kind.main else []
        forms[key] = {"description": kind.__doc__, "anyOf": [options, *bare, {"type": "null"}]}
    one_layer = {"type": "object", "properties": forms, "additionalProperties": False, "maxProperties": 1}
    bare_names = [key for key, kind in LAYERS.items() if not definitions[kind.__name__].get("required")]
    sections = {kind.__name__: definitions[kind.__name__] for kind in _SECTIONS.values()}
    sections["Range"] = definitions["Range"]
    for timed in (Train, Sweep):  # written with a unit
        sections[timed.__name__]["properties"]["time"] = {
            "type": ["string", "number"],
            "description": _about(timed, "time"),
        }
    schema = definitions["Config"] | {"$defs": sections | {"Layer": {"anyOf": [{"enum": bare_names}, one_layer]}}}
    text = json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema})
    return json.loads(text.replace(json.dumps(ANY_LAYER_SCHEMA), json.dumps({"$ref": "#/$defs/Layer"})))


def reference_tables() -> str:
    """Markdown with every key, its default and its meaning."""
    parts = [f"## `{name}`\n\n{kind.__doc__}\n\n{_table(kind)}" for name, kind in _SECTIONS.items()]
    for key, layer in LAYERS.items():
        bare = f" A bare value sets `{layer.main}`." if layer.main else ""
        parts.append(f"## Layer `{key}`\n\n{inspect.getdoc(layer)}{bare}\n\n{_table(layer)}".rstrip())
    return "\n\n".join(parts) + "\n"


def commented(values: Mapping[str, Any]) -> str:
    """A config as YAML, with each setting's meaning above it."""
    lines = []
    for section, settings in values.items():
        lines += ["", f"{section}:"]
        if section == "model":
            for layer in settings:
                kind = LAYERS[layer if isinstance(layer, str) else next(iter(layer))]
                note = [f"  # {kind.__doc__}"]
                lines += [*(note if note[0] not in lines else []), f"  - {_inline(layer)}"]
        else:
            for key, value in settings.items():
                lines += [f"  # {_about(_SECTIONS[section], key)}", f"  {_inline({key: value})}"]
    return "\n".join(lines) + "\n"


def _inline(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=10_000)
    return text.strip()[2:-2] if isinstance(value, dict) else text.strip()[1:-1]


def _about(kind: type[Options], key: str) -> str:
    return kind.model_fields[key].description or ""


def _table(kind: type[Options]) -> str:
    rows = []
    for key, schema in kind.model_json_schema().get("properties", {}).items():
        field = kind.model_fields[key]
        default = (
            "required"
            if field.is_required()
            else ""
            if field.default is None or field.default_factory
            else _inline(field.default)
        )
        choices = [c for form in schema.get("anyOf", [schema]) for c in form.get("enum", [])]
        meaning = _about(kind, key) + (f" One of: {', '.join(choices)}." if choices and key != "padding" else "")
        rows.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows]) if rows else ""
