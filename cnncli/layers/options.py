"""The base of every config section, and value types that several of them share."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from cnncli.runtime.errors import UserError, suggest

Location = tuple[str | int, ...]


class ConfigError(UserError, ValueError):
    """A wrong setting, and the keys that lead to it from whatever is being checked."""

    def __init__(self, message: str, *location: str | int) -> None:
        super().__init__(message)
        self.location: Location = location


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, written: Any) -> Any:
        for key in written if isinstance(written, dict) else ():
            if key not in cls.model_fields:
                raise ConfigError(f"unknown key {key!r}. {cls.advice(str(key))}", key)
        return {} if written is None else written

    @classmethod
    def advice(cls, unknown_key: str) -> str:
        return suggest(unknown_key, cls.model_fields)


def expecting(description: str) -> WrapValidator:
    """One plain message for a value that may take several forms, in place of one for each form."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ConfigError(f"expected {description}, not {value!r}.") from None

    return WrapValidator(validate)


Side = Annotated[int, Field(ge=1, le=8192)]
Size = Annotated[Side | tuple[Side, Side], expecting("a whole number from 1 to 8192, or [height, width]")]


def pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
