"""Stored answers on a run's own images, from heads or folds that had not seen them."""

from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from cnncli.runs.folder import Run
from cnncli.runtime.errors import UserError
from cnncli.support import files

OUT_OF_FOLD, TEST_ANSWERS = "out_of_fold.npz", "test_answers.npz"
OUT_OF_FOLD_NOTE = "The model went on to learn these images, so the answers are from heads that had not seen them."


@dataclass(frozen=True)
class Answers:
    hashes: np.ndarray  # of the images' files
    probabilities: np.ndarray  # (images, classes)
    on_half: np.ndarray | None = None  # the same, after training on half as many groups
    includes_val: bool = False  # the model went on to train on its validation images, so only these answers are fair

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these `hashes` have an answer, and the answers' rows."""
        order = np.argsort(self.hashes)
        rows = order[np.searchsorted(self.hashes, hashes, sorter=order).clip(max=len(order) - 1)]
        is_found = self.hashes[rows] == hashes
        return is_found, rows[is_found]


def write_answers(run: Run, answers: Answers, name: str = OUT_OF_FOLD) -> None:
    with files.replacing((run.staging_folder if run.is_staged else run.path) / name) as file:
        np.savez(file, **{name: value for name, value in vars(answers).items() if value is not None})


def read_answers(run: Run, name: str = OUT_OF_FOLD) -> Answers | None:
    staged = run.staging_folder / name  # an extension's, which must not speak for the model that is still in use
    if not (stored := read_arrays(staged if run.is_staged and staged.exists() else run.path / name)):
        return None
    return Answers(stored["hashes"], stored["probabilities"], stored.get("on_half"), bool(stored["includes_val"]))


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """The arrays of these `names`, or all, in one of a run's .npz files. Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        with path.open("rb") as file:
            arrays = np.load(file)
            return {name: arrays[name] for name in names or arrays}
    except (ValueError, EOFError, KeyError, BadZipFile):
        raise UserError(f"{path} is damaged, so the model's scores could not be trusted. Restore it.") from None
