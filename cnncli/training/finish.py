"""The end of a run: the export, scores in full precision, the report, and the result that marks it finished."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from cnncli.data.dataset import Dataset, may_score_samples
from cnncli.data.groups import Exposure, Groups
from cnncli.data.images import load_images
from cnncli.runs.answers import OUT_OF_FOLD_NOTE, TEST_ANSWERS, Answers, read_answers, write_answers
from cnncli.runs.folder import Run
from cnncli.runs.lineage import learnt_splits
from cnncli.runs.model import Model, onnx_output
from cnncli.runs.report import report_page
from cnncli.runtime.engine import PROBABILITIES, UNFAMILIAR, Outputs
from cnncli.runtime.errors import ExportFailed
from cnncli.scoring.comparison import in_terms_of, paired
from cnncli.scoring.evaluation import Evaluation, model_label_notes
from cnncli.scoring.outcome import Outcome, conclude
from cnncli.support import files
from cnncli.support.progress import log, tracked
from cnncli.training.schedule import Clock
from cnncli.training.side_by_side import SideBySide, side_by_side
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
    val_unfamiliar: np.ndarray | None = None  # a mask of the validation images, if the familiarity saw them all

    @property
    def best_epoch(self) -> int:
        """The epoch whose weights are saved. 0 is the head that was fitted on the frozen backbone."""
        return self.state.best.epoch if self.state.best else 0


def finish_run(trained: Trained, model: Model) -> None:
    """Export the best `model`, score it, and write the report and the result."""
    from cnncli.reports import charts
    from cnncli.runs.board import Board

    run, dataset = trained.run, trained.dataset
    rows = dataset.rows["val"] if len(dataset.rows["val"]) else dataset.rows["train"]
    checked_rows = rows[:: ceil(len(rows) / _EXPORT_CHECK_IMAGES)]
    try:
        content, _ = model.to_onnx(dataset.images.take(checked_rows))
        onnx_output(run.onnx_file, force=True).write(content)
    except ExportFailed as error:
        log.warning(f"{error}\nPredicting will go through torch, which starts more slowly.")
    outcome = _outcome(model, trained, ("val", "test"))
    shown = outcome.leading or _evaluate(model, trained, "train", None)
    if counts := shown.scores.confusion:
        Board(run).picture(
            "val", f"confusion/{shown.split}", charts.confusion(counts, model.classes), trained.state.epoch
        )
    files.write(run.report_file, report_page(model, shown, outcome))
    _write_result(trained, outcome, side_by_side(model, dataset, outcome))


def finish_part(trained: Trained, model: Model, splits: Sequence[str] = ("val", "test")) -> None:
    """For a fold or a sweep's trial, which need only their scores on these `splits`."""
    outcome = _outcome(model, trained, splits)
    if test := outcome.evaluations.get("test"):  # the folds' answers are pooled once all are done
        hashes = trained.dataset.images.facts["hash"][trained.dataset.rows["test"]]
        write_answers(trained.run, Answers(hashes, test.probabilities), TEST_ANSWERS)
    _write_result(trained, outcome)


def _outcome(model: Model, trained: Trained, splits: Sequence[str]) -> Outcome:
    dataset, state, answers = trained.dataset, trained.state, read_answers(trained.run)
    # The head's out-of-fold answers say nothing of a model that later epochs have changed.
    head = None if trained.best_epoch else answers
    evaluations = {s: _evaluate(model, trained, s, head) for s in splits if len(dataset.rows[s])}
    on_half = None
    if head:
        evaluations["out_of_fold"] = _out_of_fold(dataset, head, head.probabilities)
        on_half = None if head.on_half is None else _out_of_fold(dataset, head, head.on_half).scores
    return conclude(
        evaluations,
        [record.to_json() for record in state.history],
        trained.best_epoch,
        has_backbone="pretrained" in model.card.layers[0],
        is_val_given=any(dataset.samples[row].split == "val" for row in dataset.rows["val"]),
        on_half=on_half,
    )


def _evaluate(model: Model, trained: Trained, split: str, head: Answers | None) -> Evaluation:
    """Score a split, from the answers that training left where it can. `head` holds the out-of-fold ones."""
    dataset, rows, learnt = trained.dataset, trained.dataset.rows[split], learnt_splits(trained.run)
    notes = model_label_notes(dataset.samples)
    if split == "val" and head and head.includes_val:
        outputs = {PROBABILITIES: head.probabilities[head.find(dataset.images.facts["hash"][rows])[1]]}
        learnt, notes = ("train",), (OUT_OF_FOLD_NOTE,)
    elif split == "val" and trained.val_probabilities is not None:
        outputs = {PROBABILITIES: trained.val_probabilities}
    else:
        batches = dataset.images.batches(rows, model.engine.batch_size)
        outputs = model.outputs_of_all(tracked(batches, f"Scoring {split}", len(rows)))
    if split == "val" and trained.val_unfamiliar is not None:
        outputs.setdefault(UNFAMILIAR, trained.val_unfamiliar)
    unreadable = [(dataset.samples[row], error) for row, error in dataset.images.errors.items()]
    skipped = {sample.path: error for sample, error in unreadable if sample.split == split}
    found = _evaluation(split, dataset, rows, outputs, dataset.groups_after_learning(learnt))
    return replace(found, skipped=skipped, notes=notes)


def _out_of_fold(dataset: Dataset, head: Answers, probabilities: np.ndarray) -> Evaluation:
    rows = np.concatenate([dataset.rows["train"], dataset.rows["val"]])
    is_found, places = head.find(dataset.images.facts["hash"][rows])
    outputs = {PROBABILITIES: probabilities[places]}
    return _evaluation("out-of-fold", dataset, rows[is_found], outputs, dataset.groups.forgetting())


def _evaluation(name: str, dataset: Dataset, rows: np.ndarray, outputs: Outputs, groups: Groups) -> Evaluation:
    samples, is_fair = [dataset.samples[row] for row in rows], may_score_samples(dataset.samples)[rows]
    return Evaluation(name, dataset.task, samples, outputs, groups.take(rows), may_score=is_fair)


def _write_result(trained: Trained, outcome: Outcome, distillation: SideBySide | None = None) -> None:
    state = trained.state
    result: dict[str, Any] = {"best_epoch": trained.best_epoch, "epochs": state.epoch, "device": trained.device}
    result |= outcome.to_json()
    if table := trained.dataset.table:
        result["table"] = asdict(table)
    if distillation:
        result["distillation"] = distillation.to_json()
        result["summary"] += distillation.lines()
    if trained.parent:
        result["comparison"] = _compare(trained.parent, outcome)
        result["summary"].append(result["comparison"]["summary"])
    files.write_json(
        trained.run.result_file, result | {"seconds": round(state.earlier_seconds + trained.clock.spent, 1)}
    )


def _compare(parent: Model, outcome: Outcome) -> dict[str, Any]:
    """The earlier model and this one, on the test images (else the validation images) that are new to both."""
    earlier = Run(parent.folder)
    if not earlier.model_file.exists():
        return {"images": 0, "summary": f"{earlier} is gone, so it is not compared."}
    new = outcome.evaluations.get("test") or outcome.evaluations.get("val")
    if not new or new.exposure is not Exposure.NEW:
        return {"images": 0, "summary": f"No held-out image is new to both models, so {earlier} is not compared."}
    new = new.take(new.counted_rows)
    images = load_images([sample.source for sample in new.samples], parent.card.preprocessing)
    outputs = parent.outputs_of_all(images.batches(np.arange(len(new.paths)), parent.engine.batch_size))
    old = replace(new, outputs=in_terms_of(new.task, outputs[PROBABILITIES], parent.classes))

    def compared(rows: np.ndarray) -> dict[str, Any]:
        both = paired(("the earlier model", "the new model"), old.take(rows), new.take(rows))
        was, now = both.a.scores.main, both.b.scores.main
        words = (
            f"{len(rows):,} {new.split} images: {new.task.measure} {was:.1%} before, {now:.1%} now, {both.sentence()}"
        )
        return {"images": len(rows), "old": was, "new": now, "interval": both.difference.interval, "summary": words}

    found = compared(np.arange(len(new.paths)))
    found["summary"] = f"Beside {earlier.path.name}, on images that neither trained on; {found['summary']}."
    is_new_class = np.array([name not in parent.classes for name in new.classes])
    shared = ~(new.task.multi_hot(new.labels) & is_new_class).any(axis=1)
    if shared.any() and not shared.all():
        found["shared_classes"] = compared(np.flatnonzero(shared))
        found["summary"] += f" On the classes that both know, {found['shared_classes']['summary']}."
    return found
