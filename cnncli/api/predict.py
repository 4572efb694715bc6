"""Loading a trained model, and labelling files with it."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from cnncli.data.tree import find_images
from cnncli.runs.opening import LARGE_JOB, ModelSource, find_model, open_engine
from cnncli.runtime.decision import Prediction
from cnncli.runtime.predictor import Predictor
from cnncli.support.files import unused_names

_UNSAFE_IN_A_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.I)


def load(model: ModelSource = None, *, device: str = "auto") -> Predictor:
    """A model ready to predict: from a run, a safetensors or ONNX file, or by default the newest finished run.

    With `auto` or `cpu` it runs on ONNX Runtime, without importing torch. Name a GPU for large jobs.
    """
    return Predictor(open_engine(find_model(model), device))


def open_job(
    inputs: Iterable[str], model: ModelSource, device: str, skip: Path | None = None
) -> tuple[Predictor, Iterator[str], int | None]:
    """The predictor that suits so many images, their paths, and their number if it is small.

    Images inside `skip` are passed over.
    """
    stored, paths = find_model(model), find_images(inputs)
    if skip:
        inside = os.path.join(os.path.abspath(skip), "")
        paths = (path for path in paths if not os.path.abspath(path).startswith(inside))
    first = list(islice(paths, LARGE_JOB))
    count = len(first) if len(first) < LARGE_JOB else None
    return Predictor(open_engine(stored, device, len(first))), chain(first, paths), count


def copy_sorted(prediction: Prediction, folder: Path) -> None:
    """Copy an image into a folder for each of its labels. No file is overwritten, and none is copied twice."""
    if prediction.path is None or prediction.error:
        return
    labels = [prediction.label or "unsure"] if prediction.labels is None else prediction.labels or ["no label"]
    for label in labels:
        place = folder / _UNSAFE_IN_A_NAME.sub("_", label)
        place.mkdir(parents=True, exist_ok=True)
        for target in unused_names(place / os.path.basename(prediction.path), keep_suffix=True):
            with suppress(FileExistsError), open(prediction.path, "rb") as source, target.open("xb") as copy:
                shutil.copyfileobj(source, copy)
                break
            if target.is_file() and filecmp.cmp(prediction.path, target, shallow=False):
                break
