"""Telling data that Python holds from the paths and values that a config can."""

from collections.abc import Mapping
from typing import Any

IN_MEMORY_KEYS = {"path": "train", "val": "val", "test": "test"}  # the `data` keys that take it, and their splits


def is_in_memory(value: Any) -> bool:
    """Whether this is meant as (images, labels), an array or a torch `Dataset`, and so is no path or list of paths."""
    if isinstance(value, list | tuple):
        is_pair = isinstance(value, tuple) and any(isinstance(item, list) for item in value)
        return is_pair or any(hasattr(item, "ndim") for item in value[:2])
    is_container = hasattr(value, "__getitem__") or hasattr(value, "__iter__")
    return is_container and not isinstance(value, str | bytes | Mapping)


def plain_copy(value: Any) -> Any:
    """Mappings and lists are copied, so that settings can be changed. Arrays and modules in them are shared."""
    if isinstance(value, Mapping):
        return {key: plain_copy(inner) for key, inner in value.items()}
    return [plain_copy(inner) for inner in value] if isinstance(value, list) and not is_in_memory(value) else value
