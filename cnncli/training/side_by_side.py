"""A finished student beside its teacher: size, speed and score."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cnncli.config.loading import load_config
from cnncli.data.dataset import Dataset
from cnncli.data.groups import Exposure
from cnncli.data.images import load_images
from cnncli.runs.folder import Run
from cnncli.runs.model import Model
from cnncli.runs.speed import MEASURING_SECONDS, Measured, images_per_second
from cnncli.runs.split_file import read_split
from cnncli.runtime.engine import PROBABILITIES
from cnncli.scoring.comparison import in_terms_of
from cnncli.scoring.outcome import Outcome
from cnncli.support.progress import log
from cnncli.support.text import table

_FULL_PRECISION_COST = 2  # of scoring an image, over that of its features, which may be computed in bf16
_SEEN_NOTE = (
    "The teacher has learnt these images or related ones, so they count as seen for its student too. "
    "For a fair score, train both with --set data.test=0.2."
)


@dataclass(frozen=True)
class SideBySide:
    teacher: Measured
    student: Measured
    split: str
    measure: str
    images: int
    is_fair: bool  # whether the images are new to both models

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> list[str]:
        header = ["", "size", "images/s", f"{self.measure} on {self.images:,} {self.split} images"]
        rows = table([header, ["teacher", *self.teacher.cells()], ["student", *self.student.cells()]]).splitlines()
        return rows if self.is_fair else [*rows, _SEEN_NOTE]


def side_by_side(student: Model, dataset: Dataset, outcome: Outcome) -> SideBySide | None:
    """A `student` and its teacher on this machine's CPU, and on the `dataset`'s test or else validation images.

    None for a model without a teacher, or without held-out images in its `outcome`.
    """
    assert student.run
    named = load_config(student.run.config_file).train.teacher
    if not (named and (scored := outcome.evaluations.get("test") or outcome.evaluations.get("val"))):
        return None
    if not (teacher := Run(Path(named))).model_file.exists():
        log.info(f"The teacher {teacher} is gone, so it is not compared.")
        return None
    model = Model.of_run(teacher, "cpu")
    score = _recorded_score(teacher, dataset, scored.split, scored.scores.images)
    if score is None:
        fair = scored.take(scored.counted_rows)
        images = load_images([sample.source for sample in fair.samples], model.card.preprocessing)
        outputs = model.outputs_of_all(images.batches(np.arange(len(fair.samples)), model.engine.batch_size))
        score = replace(fair, outputs=in_terms_of(fair.task, outputs[PROBABILITIES], model.classes)).scores.main
    on_cpu = student if student.device == "cpu" else Model.of_run(student.run, "cpu")
    measured = _measured(model, score), _measured(on_cpu, scored.scores.main)
    return SideBySide(
        *measured, scored.split, scored.task.measure, scored.scores.images, scored.exposure is Exposure.NEW
    )


def seconds_needed(teacher: Model, dataset: Dataset, seconds_per_image: float) -> float:
    """About what `side_by_side` will take on this `dataset`, with a `teacher` of this speed."""
    split = "test" if len(dataset.rows["test"]) else "val"
    images = 0 if _has_same_images(Run(teacher.folder), dataset, split) else len(dataset.rows[split])
    return 4 * MEASURING_SECONDS + _FULL_PRECISION_COST * images * seconds_per_image


def _recorded_score(teacher: Run, dataset: Dataset, split: str, images: int) -> float | None:
    """The teacher's own result, if it is for the same images. It is fair even if the teacher went on to learn them."""
    figures = teacher.result.get(split) if _has_same_images(teacher, dataset, split) else None
    return figures[dataset.task.measure.lower()] if figures and figures["images"] == images else None


def _has_same_images(teacher: Run, dataset: Dataset, split: str) -> bool:
    is_multi, hashes = dataset.task.name == "multi", dataset.images.facts["hash"]
    own = {(hashes[row].decode(), frozenset(dataset.samples[row].labels)) for row in dataset.rows[split]}
    lines = [line for line in read_split(teacher) if line.split == split]
    return teacher.is_finished and own == {(line.hash, frozenset(line.sample(is_multi).labels)) for line in lines}


def _measured(model: Model, score: float) -> Measured:
    exported = model.file.with_suffix(".onnx")
    size = (exported if exported.exists() else model.file).stat().st_size
    return Measured(size, images_per_second(model.engine, model.card.preprocessing.shape), score)
