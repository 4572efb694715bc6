"""The folder of a cross-validation or a sweep, whose runs lie inside it."""

import logging
import uuid
from pathlib import Path

from cnncli.config import loading
from cnncli.config.schema import Config
from cnncli.data.dataset import prepare
from cnncli.runs.folder import Run, claim
from cnncli.runs.split_file import write_split
from cnncli.runtime.errors import UserError
from cnncli.support import files
from cnncli.support.progress import reporting
from cnncli.training.resolve import Setup, differences


def open_parts(setup: Setup[Config], name: str, out: Path | None, may_exist: bool) -> Run:
    """A new folder, or if it `may_exist`, one that was begun with the same settings on the same images and labels.

    Its `parts_file` holds an id, which tells it from other folders of the same name.
    """
    from cnncli.training.plan import preprocessing_for
    from cnncli.training.run_data import require_same_data

    config, manifest = setup.config, setup.manifest
    with setup.locating(), reporting(logging.ERROR):  # the first of its runs gives the same notices
        dataset = prepare(manifest, config.data, preprocessing_for(config), config.train.seed)
    folder = (
        Run(out) if out and may_exist and (Run(out).parts_file.exists() or Run(out).is_vacant) else claim(name, out)
    )
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.locked(wait=60):  # a sweep's workers may start at once
        if not folder.parts_file.exists():
            files.write(folder.parts_file, uuid.uuid4().hex)
        if not folder.config_file.exists():
            files.write(folder.config_file, loading.to_yaml(config))
        elif changed := differences(loading.load_config(folder.config_file), config):
            raise UserError(
                f"{folder} was begun with other settings ({changed}). Repeat its command, or use another folder."
            )
        if not folder.split_file.exists():
            write_split(folder, dataset)
        require_same_data(folder, dataset)
    return folder
