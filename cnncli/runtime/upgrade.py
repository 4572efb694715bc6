"""Reading format 1 as format 2. No other code knows of older formats."""

import json
from collections.abc import Mapping

FORMAT = 2
CARD_KEY, STATE_KEY = "cnncli", "state"


def upgrade(metadata: Mapping[str, str]) -> dict[str, str]:
    """The metadata of a model file or a checkpoint, as this version writes it. Tensors need no change."""
    upgraded, card = dict(metadata), json.loads(metadata[CARD_KEY])
    if card["format"] != 1:
        return upgraded
    preprocessing = card["preprocessing"] | {"whites": [1, 255, 4095, 65535]}
    upgraded[CARD_KEY] = json.dumps(card | {"format": FORMAT, "preprocessing": preprocessing, "rules": {}})
    if "position" in upgraded:
        old = json.loads(upgraded.pop("position"))
        names = {"fraction": "progress", "passes": "micro_batches", "tally": "totals", "waited": "epochs_since_best"}
        state = {names.get(key, key): value for key, value in old.items()}
        state["planned_epochs"], state["planned_seconds"] = state.pop("planned")
        best_epoch, merit = state.pop("best_epoch"), state["best"]
        state["best"] = merit and {"epoch": best_epoch, "score": merit[0], "loss": -merit[1] if merit[1:] else 0.0}
        upgraded[STATE_KEY] = json.dumps(state)
    return upgraded
