"""The end of a run: the export, scores in full precision, the report, and the result that marks it finished."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cnncli.data.dataset import Dataset
from cnncli.data.images import Images, load_images
from cnncli.layers.summary import summarize
from cnncli.nn.export import ExportFailed, export
from cnncli.nn.inference import TorchEngine
from cnncli.nn.objective import Objective
from cnncli.nn.store import load_model, steps_of
from cnncli.reports import charts, pages
from cnncli.runs.folder import Run
from cnncli.runs.opening import SOURCE_KEY, find_model, open_engine
from cnncli.runs.split_file import read_split, splits_by_content
from cnncli.runtime.decision import Decider
from cnncli.runtime.engine import Engine, OnnxEngine
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.metrics import multi_hot, score
from cnncli.support import files
from cnncli.support.progress import Progress, log
from cnncli.training.journal import Journal
from cnncli.training.role import Role

_EXPORT_CHECK_IMAGES = 4


def finish(run: Run, dataset: Dataset, journal: Journal, device: torch.device, role: Role) -> dict[str, Any]:
    """The run's result."""
    model, card = load_model(run.model_file)
    engine: Engine | None = None
    if not role.is_part:
        rows = dataset.rows["val"] if len(dataset.rows["val"]) else dataset.rows["train"]
        pixels = dataset.images.take(rows[:: -(-len(rows) // _EXPORT_CHECK_IMAGES)])
        try:
            files.write(run.onnx_file, export(model, card, pixels, {SOURCE_KEY: files.file_digest(run.model_file)})[0])
            engine = OnnxEngine(run.onnx_file) if device.type == "cpu" else None
        except ExportFailed as error:
            log.warning(f"{error}\nPredicting will go through torch, which starts more slowly.")
    engine = engine or TorchEngine(model, card, device)
    known = {"val": journal.best_logits if device.type == "cpu" else None}
    evaluations = [_evaluate(engine, dataset, s, known.get(s)) for s in role.scored if len(dataset.rows[s])]
    position = journal.position
    result: dict[str, Any] = {"best_epoch": position.best_epoch, "epochs": position.epoch, "device": str(device)}
    result["summary"] = [sentence for evaluation in evaluations for sentence in evaluation.sentences()]
    result |= {evaluation.split: evaluation.to_json(by_threshold=()) for evaluation in evaluations}
    if position.out_of_fold and position.best_epoch == 0:
        result["out_of_fold"] = position.out_of_fold
        headline = f"{position.out_of_fold['images']:,} training images: {position.out_of_fold['headline']}"
        result["summary"].insert(0, f"out-of-fold, {headline}")
    if journal.settings.start_from:
        result["comparison"] = _compare(Run(Path(journal.settings.start_from)), dataset, evaluations)
        result["summary"].append(result["comparison"]["summary"])
    if not role.is_part:
        shown = evaluations[-1] if evaluations else _evaluate(engine, dataset, "train", None)
        if journal.board and shown.scores.confusion:
            picture = charts.confusion(shown.scores.confusion, card.classes)
            journal.board.picture("val", f"confusion/{shown.split}", picture, position.epoch)
        config = run.config_file.read_text(encoding="utf-8")
        layers = summarize(steps_of(card))
        files.write(run.report_file, pages.report(run.path.name, shown, card, layers, position.history, config))
    return result


def _evaluate(engine: Engine, dataset: Dataset, split: str, logits: Tensor | None) -> Evaluation:
    card, rows = engine.card, dataset.rows[split]
    if logits is None:
        probabilities = _probabilities(engine, dataset.images, rows, f"Scoring {split}")
    else:
        probabilities = Objective(len(card.classes), card.multi_label).probabilities(logits, card.temperature).numpy()
    paths = [dataset.samples[row].path for row in rows]
    unreadable = {
        dataset.samples[r].path: e for r, e in dataset.images.errors.items() if dataset.samples[r].split == split
    }
    decisions = Decider(card).decide(probabilities)
    return Evaluation(
        split, card.classes, paths, dataset.labels[rows], probabilities, decisions, dataset.seen(split), unreadable
    )


def _probabilities(engine: Engine, images: Images, rows: np.ndarray, label: str) -> np.ndarray:
    parts = []
    with Progress(label, len(rows)) as progress:
        for probabilities in engine.map(engine, images.batches(rows, engine.batch_size)):
            parts.append(probabilities)
            progress.advance(len(probabilities))
    return np.concatenate(parts)


def _compare(earlier: Run, dataset: Dataset, evaluations: list[Evaluation]) -> dict[str, Any]:
    """The earlier model and this one, on the test images (else the validation images) that neither trained on."""
    nothing = {"images": 0, "summary": f"No held-out image is new to both models, so {earlier} is not compared."}
    if not evaluations or not earlier.model_file.exists():
        return nothing
    new = evaluations[-1]
    trained = dataset.images.are_among(splits_by_content(read_split(earlier))["train"])
    fresh = np.flatnonzero(~new.seen & ~trained[dataset.rows[new.split]])
    if not len(fresh):
        return nothing
    engine = open_engine(find_model(earlier), "cpu")
    images = load_images([new.paths[row] for row in fresh], engine.card.preprocessing)
    answers = dict(
        zip(engine.card.classes, _probabilities(engine, images, np.arange(len(fresh)), "Comparing").T, strict=True)
    )
    old = np.stack([answers.get(name, np.zeros(len(fresh))) for name in new.classes], axis=1)

    def pair(rows: np.ndarray) -> dict[str, Any]:
        labels, both = new.labels[fresh][rows], (old[rows], new.probabilities[fresh][rows])
        was, now = (score(probabilities, labels, new.classes).main for probabilities in both)
        measure = "mAP" if dataset.multi_label else "accuracy"
        words = f"{len(labels):,} {new.split} images: {measure} {was:.1%} before, {now:.1%} now"
        return {"images": len(labels), "old": was, "new": now, "summary": words}

    found = pair(np.ones(len(fresh), bool))
    found["summary"] = f"Beside {earlier.path.name}, on images that neither trained on; {found['summary']}."
    is_new_class = np.array([name not in answers for name in new.classes])
    shared = ~(multi_hot(new.labels[fresh], len(new.classes)) & is_new_class).any(axis=1)
    if shared.any() and not shared.all():
        found["shared_classes"] = pair(shared)
        found["summary"] += f" On the classes that both know, {found['shared_classes']['summary']}."
    return found
