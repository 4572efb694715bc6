"""Writing a commented config that suits some data."""

import json
import os
from contextlib import suppress
from pathlib import Path

from cnncli.config import loading, reference
from cnncli.config.data.reading import NAMED_DATA
from cnncli.config.loading import DataSource, Overrides
from cnncli.data.dataset import training_task
from cnncli.data.manifest import encode
from cnncli.runtime.errors import UserError
from cnncli.support.outputs import Output, protecting_inputs, write_all
from cnncli.support.text import printable
from cnncli.training.resolve import chosen_for, data_only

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
    data: DataSource,
    out: str | os.PathLike[str] = "config.yaml",
    *,
    scratch: bool = False,
    overrides: Overrides = (),
    device: str = "auto",
    force: bool = False,
) -> Path:
    """Write the config that `train` would choose for this data, and beside it a JSON Schema for editors.

    Args:
        data: A folder or table of images, or a list of those.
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
    changes = loading.parse_overrides(overrides)
    setup, plan = chosen_for(data_only(data, changes), changes, device, scratch)
    config, given = setup.config, setup.document.values
    checked = loading.to_values(config)
    # The keys that were chosen or given, with their values as checked; layers stay as short as they were written.
    values = {
        name: given[name] if name == "model" else {key: checked[name].get(key) for key in given[name]}
        for name in checked
        if name in given
    }
    if setup.document.in_memory:
        raise UserError("A config names files, and cannot hold data in memory. Give that to `train` itself.")
    encode(setup.manifest.labelled, training_task(setup.manifest))  # refuses a held-out class that training lacks
    paths = [_from_folder(path, out.absolute().parent) for path in config.data.paths]
    values["data"]["path"] = paths if len(paths) > 1 else paths[0]
    header = [f"yaml-language-server: $schema={SCHEMA_NAME}", *plan.splitlines()]
    text = "".join(f"# {printable(line)}\n" for line in header) + reference.commented(values)
    schema = json.dumps(reference.json_schema(), indent=2) + "\n"
    write_all({schema_file: schema, config_file: text + ("" if "augment" in values else _AUGMENT_HINT)})
    return out


def _from_folder(path: str, folder: Path) -> str:
    with suppress(ValueError):  # from another drive there is no relative path
        return path if path in NAMED_DATA else Path(os.path.relpath(path, folder)).as_posix()
    return path
