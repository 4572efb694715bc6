"""The end of a run: the export, scores in full precision, the report, and the result that marks it finished."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnncli.data.dataset import Dataset
from cnncli.data.images import load_images
from cnncli.runs.folder import Run
from cnncli.runs.model import Model, onnx_output
from cnncli.runs.report import report_page
from cnncli.runs.split_file import read_split, splits_by_content
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.errors import ExportFailed
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import score
from cnncli.support import files
from cnncli.support.progress import log, tracked
from cnncli.training.schedule import Clock
from cnncli.training.state import TrainState

_EXPORT_CHECK_IMAGES = 4


@dataclass(frozen=True)
class Trained:
    """A run whose best weights are saved, and which has no result yet."""

    run: Run
    dataset: Dataset
    state: TrainState
    clock: Clock
    device: str
    val_probabilities: np.ndarray | None  # the saved model's, if training has them in full precision
    parent: Model | None  # the model that it started from


def finish_run(trained: Trained) -> None:
    from cnncli.reports import charts
    from cnncli.runs.board import Board

    run, dataset = trained.run, trained.dataset
    model = Model.of_run(run, trained.device)
    rows = dataset.rows["val"] if len(dataset.rows["val"]) else dataset.rows["train"]
    try:
        onnx_output(run.onnx_file, force=True).write(
            model.to_onnx(dataset.images.take(rows[:: -(-len(rows) // _EXPORT_CHECK_IMAGES)]))[0]
        )
    except ExportFailed as error:
        log.warning(f"{error}\nPredicting will go through torch, which starts more slowly.")
    evaluations = [_evaluate(model, trained, split) for split in ("val", "test") if len(dataset.rows[split])]
    shown = evaluations[-1] if evaluations else _evaluate(model, trained, "train")
    if counts := shown.scores.confusion:
        Board(run).picture(
            "val", f"confusion/{shown.split}", charts.confusion(counts, model.classes), trained.state.epoch
        )
    files.write(run.report_file, report_page(model, shown))
    _write_result(trained, evaluations)


def finish_part(trained: Trained, splits: Sequence[str] = ("val", "test")) -> None:
    """For a fold or a sweep's trial, which need only their scores on these `splits`."""
    model = Model.of_run(trained.run, trained.device)
    _write_result(trained, [_evaluate(model, trained, split) for split in splits if len(trained.dataset.rows[split])])


def _evaluate(model: Model, trained: Trained, split: str) -> Evaluation:
    dataset, rows = trained.dataset, trained.dataset.rows[split]
    if split == "val" and trained.val_probabilities is not None:
        outputs = {PROBABILITIES: trained.val_probabilities}
    else:
        batches = dataset.images.batches(rows, model.engine.batch_size)
        outputs = model.outputs_of_all(tracked(batches, f"Scoring {split}", len(rows)))
    unreadable = [(dataset.samples[row], error) for row, error in dataset.images.errors.items()]
    skipped = {sample.path: error for sample, error in unreadable if sample.split == split}
    return Evaluation(
        split, dataset.task, [dataset.samples[row] for row in rows], outputs, dataset.seen(split), skipped
    )


def _write_result(trained: Trained, evaluations: list[Evaluation]) -> None:
    state, best_epoch = trained.state, trained.state.best.epoch if trained.state.best else 0
    result: dict[str, Any] = {"best_epoch": best_epoch, "epochs": state.epoch, "device": trained.device}
    result["summary"] = [sentence for evaluation in evaluations for sentence in evaluation.sentences()]
    result |= {evaluation.split: evaluation.to_json(by_threshold=()) for evaluation in evaluations}
    if state.out_of_fold and best_epoch == 0:
        result["out_of_fold"] = state.out_of_fold
        headline = f"{state.out_of_fold['images']:,} training images: {state.out_of_fold['headline']}"
        result["summary"].insert(0, f"out-of-fold, {headline}")
    if trained.parent:
        result["comparison"] = _compare(trained.parent, trained.dataset, evaluations)
        result["summary"].append(result["comparison"]["summary"])
    files.write_json(
        trained.run.result_file, result | {"seconds": round(state.earlier_seconds + trained.clock.spent, 1)}
    )


def _compare(parent: Model, dataset: Dataset, evaluations: list[Evaluation]) -> dict[str, Any]:
    """The earlier model and this one, on the test images (else the validation images) that neither trained on."""
    earlier = Run(parent.folder)
    nothing = {"images": 0, "summary": f"No held-out image is new to both models, so {earlier} is not compared."}
    if not evaluations or not earlier.model_file.exists():
        return nothing
    new = evaluations[-1]
    trained = dataset.images.are_among(splits_by_content(read_split(earlier))["train"])
    fresh = np.flatnonzero(~new.seen & ~trained[dataset.rows[new.split]])
    if not len(fresh):
        return nothing
    images = load_images([new.paths[row] for row in fresh], parent.card.preprocessing)
    outputs = parent.outputs_of_all(images.batches(np.arange(len(fresh)), parent.engine.batch_size))
    answers = dict(zip(parent.classes, outputs[PROBABILITIES].T, strict=True))
    old = np.stack([answers.get(name, np.zeros(len(fresh))) for name in new.classes], axis=1)

    def pair(rows: np.ndarray) -> dict[str, Any]:
        labels, both = new.labels[fresh][rows], (old[rows], new.probabilities[fresh][rows])
        was, now = (score(probabilities, labels, new.task).main for probabilities in both)
        words = f"{len(labels):,} {new.split} images: {new.task.measure} {was:.1%} before, {now:.1%} now"
        return {"images": len(labels), "old": was, "new": now, "summary": words}

    found = pair(np.ones(len(fresh), bool))
    found["summary"] = f"Beside {earlier.path.name}, on images that neither trained on; {found['summary']}."
    is_new_class = np.array([name not in answers for name in new.classes])
    shared = ~(new.task.multi_hot(new.labels[fresh]) & is_new_class).any(axis=1)
    if shared.any() and not shared.all():
        found["shared_classes"] = pair(shared)
        found["summary"] += f" On the classes that both know, {found['shared_classes']['summary']}."
    return found
