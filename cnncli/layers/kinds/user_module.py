"""A user's own `nn.Module` as a layer. Parsing one imports nothing; planning or building it runs the user's code."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field, JsonValue, PrivateAttr, field_validator, model_validator

from cnncli.layers.base import Chain, Layer, LayerPlan, Modules, Shape, is_torch_module
from cnncli.layers.options import ConfigError, Location


class UserModule(Layer):
    """Your own `nn.Module`. It takes one batch of maps or vectors, and returns one.

    As the last layer, with one output for each class, it gives the logits itself and no output layer is added.
    """

    key, main, is_local = "module", "name", False

    name: str
    """`package.file:Class`, or a function that returns a module."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Its keyword arguments. What reads as a number, true or false is passed as one."""
    folder: str | None = None
    """Where to import it from, ahead of the installed packages. By default the config's folder."""
    from_python: bool = False
    """Set in a run's config where the module was an object, and the name only says of which class."""

    _instance: Any = PrivateAttr(default=None)

    @model_validator(mode="wrap")
    @classmethod
    def _takes_an_instance(cls, written: Any, validate: Callable[[Any], Self]) -> Self:
        instance = written.get("name") if isinstance(written, dict) else None
        if not is_torch_module(instance):
            return validate(written)
        layer = validate({"name": f"{type(instance).__module__}:{type(instance).__name__}", "from_python": True})
        layer._instance = instance
        return layer

    @field_validator("args", mode="before")
    @classmethod
    def _with_types(cls, written: Any) -> Any:
        """A config's scalars arrive as text, and there is no schema here to say what each should be."""
        if isinstance(written, dict):
            return {key: cls._with_types(value) for key, value in written.items()}
        if isinstance(written, list | tuple):
            return [cls._with_types(value) for value in written]
        if isinstance(written, str) and re.fullmatch(r"true|false|-?[\d.]+(e[-+]?\d+)?", written, re.IGNORECASE):
            with suppress(ValueError):
                return json.loads(re.sub(r"^(-?)\.", r"\g<1>0.", written.lower()))
        return written

    @model_validator(mode="after")
    def _names_a_class(self) -> Self:
        if not (self.from_python or re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+", self.name)):
            raise ConfigError(f"expected file:Class, such as nets:Net for Net in nets.py, not {self.name!r}.", "name")
        return self

    def describe(self) -> str:
        return self.name.rpartition(":")[2]

    def written(self, keep_modules: bool = False) -> Any:
        if keep_modules and self._instance is not None:
            return self._instance
        return {self.key: self.model_dump(mode="json", exclude_defaults=True)}

    def plan(self, name: str, in_shape: Shape, chain: Chain) -> LayerPlan:
        from cnncli.layers.user_code import trial

        found = trial(self._create, self.name, in_shape)
        return LayerPlan(name, self, in_shape, tuple(found.outputs.shape[1:]), found.parameters, found.multiply_adds)

    def check_gives_logits(self, in_shape: Shape, location: Location) -> None:
        """Refuse, at `location`, a module that ends in a softmax: the loss would apply a second one, in silence."""
        from cnncli.layers.user_code import trial

        outputs = trial(self._create, self.name, in_shape).outputs
        if outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-5:
            raise ConfigError(
                f"{self.name} gives probabilities. Remove its softmax, so that it gives logits.", *location
            )

    def modules(self, in_shape: Shape) -> Modules:
        from cnncli.layers.user_code import with_weights

        return {"": with_weights(self._create(), in_shape)}

    def _create(self) -> Any:
        from cnncli.layers.user_code import copied, imported

        if self._instance is not None:
            return copied(self._instance)
        if self.from_python:
            raise ConfigError(f"{self.name} was given as an object in Python. Give that module again.")
        return imported(self.name, self.args, self.folder or os.getcwd())


def anchor_modules(written: Any, folder: Path) -> None:
    """Make each `module` in a stack, as it is `written` and at any depth, import from `folder` or a path within it."""
    if isinstance(written, dict) and "module" in written:
        if isinstance(written["module"], str):
            written["module"] = {"name": written["module"]}
        options = written["module"]
        if isinstance(options, dict) and not options.get("from_python") and isinstance(options.get("folder", ""), str):
            options["folder"] = os.path.abspath(folder / os.path.expanduser(options.get("folder", "")))
    elif isinstance(written, dict | list):
        for inner in written.values() if isinstance(written, dict) else written:
            anchor_modules(inner, folder)
