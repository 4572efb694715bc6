"""A model's answers on labelled images, joined with what its run remembers of those images."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cnncli.config import loading
from cnncli.data.dataset import may_score_samples
from cnncli.data.groups import Groups, find_groups
from cnncli.data.images import Decoded, decode_all, facts_of, load_images
from cnncli.data.manifest import Sample, encode
from cnncli.data.signatures import are_among, for_thumbnails, is_too_small, signatures, signatures_of
from cnncli.data.splits import joined
from cnncli.runs.answers import OUT_OF_FOLD_NOTE, read_answers
from cnncli.runs.folder import Run
from cnncli.runs.lineage import learnt_splits, read_lineage
from cnncli.runs.model import Model
from cnncli.runs.split_file import Line, read_split, recorded_groups
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.errors import UserError
from cnncli.runtime.parallel import batched
from cnncli.runtime.predictor import Predictor
from cnncli.scoring.evaluation import Evaluation, model_label_notes
from cnncli.support.progress import log
from cnncli.support.text import counted


def score_run(
    model: Model,
    samples: list[Sample],
    name: str,
    *,
    tta: bool = False,
    look: bool = True,
    is_out_of_fold: bool = False,
) -> Evaluation:
    """A model's answers, with what its run remembers of the images.

    Args:
        model: the model.
        samples: the labelled images.
        name: what to call them.
        tta: average over the flips that training used.
        look: find related images from their pixels, unless the run was told not to.
        is_out_of_fold: answer the run's own images that it has learnt as the heads did that had not.
    """
    run, model.job_size = model.run, len(samples)
    lines = read_split(run) if run else []
    has_looked = not run or loading.load_config(run.config_file).data.related
    evaluation, facts, found = answer(model, samples, name, tta, look and has_looked)
    if not (run and lines):
        note = "Without its run's folder, there is no telling whether the model was trained on these images."
        return replace(evaluation, groups=find_groups(found), notes=(note,))

    hashes, recorded = found["hash"].astype(str).tolist(), {line.path: line.hash for line in lines}
    files = [(sample.path, now) for sample, now in zip(evaluation.samples, hashes, strict=True) if sample.image is None]
    if changed := sum(recorded.get(path, now) != now for path, now in files):
        evaluation = replace(evaluation, notes=(f"{counted(changed, 'file')} changed since the model was trained.",))
        log.warning(evaluation.notes[0])
    place = {line.hash: row for row, line in enumerate(lines)}
    if not lines[0].group_id:
        note = "The run is from an earlier version, so images that are only related to its own count as new."
        evaluation = replace(evaluation, notes=(*evaluation.notes, note))
    elif (look or not has_looked) and all(now in place for now in hashes):
        return _as_recorded(evaluation, run, lines, np.array([place[now] for now in hashes]), found, is_out_of_fold)
    lineage = read_lineage(run)
    return replace(evaluation, groups=find_groups(found, lineage).knowing(are_among(facts, lineage)))


def _as_recorded(
    evaluation: Evaluation, run: Run, lines: list[Line], rows: np.ndarray, found: np.ndarray, is_out_of_fold: bool
) -> Evaluation:
    """The run's own images, at these rows of its record, keep the groups that it found, and so the scores it gave."""
    groups, fingerprints = recorded_groups(lines), np.array([line.fingerprint for line in lines])
    samples = [line.sample(evaluation.task.name == "multi") for line in lines]
    learnt, outputs, notes = learnt_splits(run), evaluation.outputs, model_label_notes(samples)
    # The stored answers speak for the head, which a finished run may or may not have kept.
    answers = read_answers(run) if is_out_of_fold and run.is_finished and "out_of_fold" in run.result else None
    if answers and (evaluation.split != "val" or answers.includes_val):
        is_found, places = answers.find(found["hash"])
        if is_found.all():
            outputs, notes = outputs | {PROBABILITIES: answers.probabilities[places]}, (OUT_OF_FOLD_NOTE,)
            groups, learnt = (groups, ("train",)) if evaluation.split == "val" else (groups.forgetting(), ())
    if all(lines[row].split == "val" for row in rows) and run.is_finished and run.result["epochs"] > 1:
        notes = (*notes, "These images also picked the best epoch, which flatters the score.")
    is_learnt = np.isin(fingerprints, fingerprints[[line.split in learnt for line in lines]])
    groups = groups.knowing(is_learnt).take(rows)
    groups = replace(groups, group_id=joined(groups.group_id, found["group"]))  # the data may name more by now
    is_fair = may_score_samples(samples)[rows]
    return replace(evaluation, outputs=outputs, groups=groups, notes=(*evaluation.notes, *notes), may_score=is_fair)


class Answered(NamedTuple):
    evaluation: Evaluation
    facts: np.ndarray  # these two have a row for each of its samples
    signatures: np.ndarray


def answer(predictor: Predictor, samples: list[Sample], name: str, tta: bool, look: bool) -> Answered:
    """Decode and answer the `samples`, holding only a few images' pixels at a time. The rest is as in `score_run`."""
    card = predictor.card
    encode(samples, card.task)  # refuses an unknown class before the work
    skipped, kept, facts, found = {}, [], [], []

    def readable() -> Iterator[Decoded]:
        decoded = decode_all([sample.source for sample in samples], card.preprocessing, "Scoring")
        for image, sample in zip(decoded, samples, strict=True):
            if image.pixels is None:
                skipped[sample.path] = image.error
            else:
                kept.append(sample)
                yield image

    def batches() -> Iterator[np.ndarray]:
        for batch in batched(readable(), predictor.engine.batch_size):
            pixels = np.stack([np.asarray(image.pixels) for image in batch])
            facts.append(facts_of(batch))
            found.append(signatures(facts[-1], [s.group for s in kept[-len(batch) :]], pixels if look else None))
            yield pixels

    outputs = predictor.outputs_of_all(batches(), tta)
    if not kept:
        path, error = next(iter(skipped.items()))
        raise UserError(f"None of the {len(samples):,} images can be read ({path}: {error}). If they moved, name DATA.")
    evaluation = Evaluation(name, card.task, kept, outputs, Groups.none(len(kept)), skipped)
    if look and is_too_small(card.preprocessing, np.concatenate(facts)):
        larger = load_images([sample.source for sample in kept], for_thumbnails(card.preprocessing))
        again = signatures_of(larger, [sample.group for sample in kept])
        again["fingerprint"] = np.concatenate(facts)["fingerprint"]
        found = [again]
    return Answered(evaluation, np.concatenate(facts), np.concatenate(found))
