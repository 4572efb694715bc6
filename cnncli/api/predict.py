"""Loading a trained model, and labelling files with it."""

import filecmp
import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from cnncli.data.tree import find_images
from cnncli.runs.model import LARGE_JOB, Model, ModelSource, find_model
from cnncli.runtime.errors import UserError
from cnncli.runtime.prediction import Prediction
from cnncli.support.files import replacing, unused_names
from cnncli.support.outputs import Output

_UNSAFE_IN_A_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.I)


def load(model: ModelSource = None, *, device: str = "auto") -> Model:
    """A model ready to predict.

    Args:
        model: A run, or a safetensors or ONNX file; by default the newest finished run.
        device: With auto or cpu it runs on ONNX Runtime, without importing torch. Name a GPU for large jobs.
    """
    found = find_model(model, device)
    _ = found.engine  # so that a damaged file is refused here
    return found


def gather_images(model: Model, inputs: Iterable[str], skip: Path | None = None) -> tuple[Iterator[str], int | None]:
    """The images in files, folders and globs, but not the copies in `skip`; and their number, if it is small.

    The `model` is told the size of the job.
    """
    paths = find_images(inputs, skip)
    first = list(islice(paths, LARGE_JOB))
    model.job_size = len(first)
    return chain(first, paths), len(first) if len(first) < LARGE_JOB else None


def copy_sorted(prediction: Prediction, folder: Path) -> None:
    """Copy an image into a folder for each of its labels. No file is overwritten, and none is copied twice."""
    if prediction.path is None or prediction.error:
        return
    for label in prediction.labels or [prediction.label or _folder_without_label(prediction)]:
        place = folder / _UNSAFE_IN_A_NAME.sub("_", label)
        for target in unused_names(place / os.path.basename(prediction.path), keep_suffix=True):
            if not os.path.lexists(target):
                with open(prediction.path, "rb") as source, replacing(target) as copy:
                    shutil.copyfileobj(source, copy)
                break
            if target.is_file() and filecmp.cmp(prediction.path, target, shallow=False):
                break


def _folder_without_label(prediction: Prediction) -> str:
    name = "unfamiliar" if prediction.unfamiliar else "unsure" if prediction.labels is None else "no label"
    return f"{name} (not the class)" if name in map(str.lower, prediction.probabilities) else name


class EmbeddingsFile:
    """Gathers answers' embeddings for an .npz file at `path`, with `paths` and a row of `embeddings` for each."""

    def __init__(self, path: Path, force: bool = False) -> None:
        self._output = Output(path, "embeddings file", force, (".npz",))
        self._paths: list[str | None] = []
        self._rows: list[np.ndarray] = []

    def add(self, prediction: Prediction) -> None:
        if prediction.embedding is not None:
            self._paths.append(prediction.path)
            self._rows.append(prediction.embedding)

    def write(self) -> None:
        if not self._rows:
            raise UserError(f"No image could be read, so {self._output.path} was not written.")
        np.savez(content := io.BytesIO(), paths=np.array(self._paths, str), embeddings=np.stack(self._rows))
        self._output.write(content.getvalue())
