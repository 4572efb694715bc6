"""What a model file says about itself, beside its weights."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from .errors import UserError
from .pixels import Preprocessing
from .task import Task, make_task
from .upgrade import CARD_KEY, FORMAT, upgrade


@dataclass(frozen=True)
class StoredRules:
    """The rules that a model answers by when its caller gives none; see `Predictor.predict`."""

    min_confidence: float = 0.0
    thresholds: dict[str, float] = field(default_factory=dict)
    always_answer: bool = False


@dataclass(frozen=True)
class Card:
    classes: list[str]
    multi_label: bool
    layers: list[Any]  # as a config's `model` section writes them
    preprocessing: Preprocessing
    flip: str = "none"  # the flips that training used
    temperature: float = 1.0  # logits are divided by it, which calibrates the probabilities
    rules: StoredRules = field(default_factory=StoredRules)

    @cached_property
    def task(self) -> Task:
        return make_task(self.classes, self.multi_label)

    def to_metadata(self) -> dict[str, str]:
        return {CARD_KEY: json.dumps({"format": FORMAT, **asdict(self)})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, file: object) -> "Card":
        if not metadata or CARD_KEY not in metadata:
            raise UserError(f"{file} is a foreign file: cnn did not write it.")
        try:
            fields = json.loads(upgrade(metadata)[CARD_KEY])
            if (version := fields.pop("format")) > FORMAT:
                raise UserError(
                    f"{file} has the newer format {version}, and this cnn reads up to {FORMAT}. Upgrade cnn."
                )
            parts = {"preprocessing": Preprocessing(**fields["preprocessing"]), "rules": StoredRules(**fields["rules"])}
            return cls(**fields | parts)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is damaged: its description cannot be read ({error}).") from error
