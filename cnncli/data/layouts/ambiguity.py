"""Refusing data that can be read in more than one way."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cnncli.runtime.errors import UserError
from cnncli.support.text import command, printable

_MOST_SHOWN = 12


class Choice(NamedTuple):
    """One reading, and the `data.` setting that picks it."""

    key: str
    value: str | list[str] | Mapping[str, str]
    meaning: str

    def __str__(self) -> str:
        is_plain = isinstance(self.value, str) and self.value == self.value.strip().lstrip("[{'\"")
        value = self.value if is_plain else json.dumps(self.value, ensure_ascii=False)
        return printable(f"{command('--set', f'data.{self.key}={value}')}    {self.meaning}")


class Ambiguous(UserError):
    """The evidence allows several readings. The message shows each."""

    def __init__(self, question: str, choices: Iterable[Choice] = ()) -> None:
        shown = list(choices)[:_MOST_SHOWN]
        keys = " or ".join(dict.fromkeys(f"data.{choice.key}" for choice in shown))
        super().__init__("\n  ".join([f"{question} Set {keys}:", *map(str, shown)]) if shown else question)
