"""Writing a commented config that suits some data."""

import os
from contextlib import suppress
from pathlib import Path

from cnncli.api.settings import chosen_for
from cnncli.config import loading, reference
from cnncli.config.data.reading import NAMED_DATA
from cnncli.config.loading import Overrides
from cnncli.runtime.errors import UserError
from cnncli.support import files
from cnncli.support.text import printable

SCHEMA_NAME = "cnn.schema.json"

_AUGMENT_HINT = """
# Name only the changes that leave your labels true. `cnn preview` shows them.
# augment:
#   flip: horizontal
#   rotate: 10
#   zoom: 0.1
"""


def init(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] = "config.yaml",
    *,
    scratch: bool = False,
    overrides: Overrides = (),
    device: str = "auto",
) -> Path:
    """Write the config that `train` would choose for this data, and beside it a JSON Schema for editors.

    With `scratch`, it is a stack of layers in place of a pretrained backbone.
    """
    out = Path(out)
    if out.exists():
        raise UserError(f"{out} exists already, and is never overwritten. Name another file in --out.")
    chosen, plan = chosen_for(data, overrides, device, scratch)
    document = loading.read(chosen, overrides)
    config = loading.validate(document)
    checked = loading.to_values(config)
    # The keys that were chosen or given, with their values as checked; layers stay as short as they were written.
    values = {
        name: keys if name == "model" else {key: checked[name].get(key) for key in keys}
        for name, keys in document.values.items()
    }
    if config.data.path not in NAMED_DATA:
        with suppress(ValueError):  # from another drive there is no relative path
            values["data"]["path"] = Path(os.path.relpath(config.data.path or "", out.absolute().parent)).as_posix()
    header = [f"yaml-language-server: $schema={SCHEMA_NAME}", *plan.splitlines()]
    text = "".join(f"# {printable(line)}\n" for line in header) + reference.commented(values)
    files.write_json(out.with_name(SCHEMA_NAME), reference.json_schema())
    files.write(out, text + ("" if "augment" in values else _AUGMENT_HINT))
    return out
