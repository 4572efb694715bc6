"""Writing a commented config that suits some data."""

import json
import os
from contextlib import suppress
from pathlib import Path

from cnncli.config import loading, reference
from cnncli.config.data.reading import NAMED_DATA
from cnncli.config.loading import Overrides
from cnncli.support.outputs import Output, protecting_inputs, write_all
from cnncli.support.text import printable
from cnncli.training.resolve import chosen_for

SCHEMA_NAME = "cnn.schema.json"

_AUGMENT_HINT = """
# Name only the changes that leave your labels true. `cnn preview` shows them.
# augment:
#   flip: horizontal
#   rotate: 10
#   zoom: 0.1
"""


@protecting_inputs()
def init(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] = "config.yaml",
    *,
    scratch: bool = False,
    overrides: Overrides = (),
    device: str = "auto",
    force: bool = False,
) -> Path:
    """Write the config that `train` would choose for this data, and beside it a JSON Schema for editors.

    Args:
        data: A folder or table of images.
        out: The config's file, which must not exist.
        scratch: Choose a stack of layers, in place of a pretrained backbone.
        overrides: Settings to replace, as in `train`.
        device: auto, cpu, cuda, cuda:N or mps.
        force: Replace the file, if it exists.
    """
    out = Path(out)
    # A config is there to be edited, so not even an earlier one of ours is replaced.
    config_file = Output(out, "config", force, recognize=lambda _: False)
    schema_file = Output(out.with_name(SCHEMA_NAME), "schema", force, recognize=lambda text: b'"Layer": {' in text)
    setup, plan = chosen_for(data, loading.parse_overrides(overrides), device, scratch)
    config, given = setup.config, setup.document.values
    checked = loading.to_values(config)
    # The keys that were chosen or given, with their values as checked; layers stay as short as they were written.
    values = {
        name: given[name] if name == "model" else {key: checked[name].get(key) for key in given[name]}
        for name in checked
        if name in given
    }
    if config.data.path not in NAMED_DATA:
        with suppress(ValueError):  # from another drive there is no relative path
            values["data"]["path"] = Path(os.path.relpath(config.data.path or "", out.absolute().parent)).as_posix()
    header = [f"yaml-language-server: $schema={SCHEMA_NAME}", *plan.splitlines()]
    text = "".join(f"# {printable(line)}\n" for line in header) + reference.commented(values)
    schema = json.dumps(reference.json_schema(), indent=2) + "\n"
    write_all({schema_file: schema, config_file: text + ("" if "augment" in values else _AUGMENT_HINT)})
    return out
