"""What a model file says about itself, beside its weights."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .errors import UserError
from .pixels import Preprocessing

FORMAT = 1
METADATA_KEY = "cnncli"


@dataclass(frozen=True)
class Card:
    classes: list[str]
    multi_label: bool
    layers: list[Any]  # as a config's `model` section writes them
    preprocessing: Preprocessing
    flip: str = "none"  # the flips that training used
    temperature: float = 1.0

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps({"format": FORMAT, **asdict(self)})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, file: object) -> "Card":
        if not metadata or METADATA_KEY not in metadata:
            raise UserError(f"{file} is a foreign file: cnn did not write it.")
        try:
            fields = json.loads(metadata[METADATA_KEY])
            if (version := fields.pop("format")) > FORMAT:
                raise UserError(
                    f"{file} has the newer format {version}, and this cnn reads up to {FORMAT}. Upgrade cnn."
                )
            preprocessing = fields.pop("preprocessing")
            levels = preprocessing.pop("levels")
            return cls(preprocessing=Preprocessing(**preprocessing, levels=levels and tuple(levels)), **fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is damaged: its description cannot be read ({error}).") from error
