"""Which figure a run leads with, and its verdict."""

import numpy as np
import pytest

from cnncli.data.groups import Exposure, Groups
from cnncli.data.manifest import Sample
from cnncli.runtime.task import SingleLabel
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.outcome import conclude

TASK = SingleLabel(["a", "b"])


def evaluation(confusion, exposure=Exposure.NEW, shots=1):
    cells = np.repeat(np.arange(4), np.ravel(confusion) * shots)
    rows, samples = np.arange(len(cells)), [Sample(str(row), ("ab"[cell // 2],)) for row, cell in enumerate(cells)]
    groups = Groups(rows // shots, rows, np.full(len(rows), exposure), np.zeros(len(rows), bool))
    return Evaluation("any", TASK, samples, {"probabilities": np.eye(2)[cells % 2]}, groups)


def right(share, count, **options):
    hits = round(share * count / 2)
    return evaluation([[hits, count // 2 - hits], [count // 2 - hits, hits]], **options)


def outcome(accuracies=(0.99,), train=1.0, is_val_given=False, **evaluations):
    history = [
        {"epoch": epoch, "val_accuracy": value, "val_loss": 0.2, "train_accuracy": train, "train_loss": 0.2}
        for epoch, value in enumerate(accuracies, "out_of_fold" not in evaluations)
    ]
    best = history[int(np.argmax(accuracies))]["epoch"]
    return conclude(evaluations, history, best, has_backbone=False, is_val_given=is_val_given, on_half=None)


def test_the_estimate_comes_from_the_best_founded_source():
    val, pooled = right(0.85, 60), right(0.78, 240)
    assert outcome(val=val).estimate.source == "val"
    assert outcome(val=val, out_of_fold=pooled).estimate.source == "out_of_fold"
    assert outcome(val=val, out_of_fold=pooled, test=right(0.8, 40)).estimate.source == "test"
    assert outcome(val=right(0.5, 60), out_of_fold=pooled, is_val_given=True).estimate.source == "val"
    leaked = outcome(val=val, test=right(1, 40, exposure=Exposure.RELATED)).estimate
    assert leaked.source == "val"
    assert "test score is not used" in leaked.qualifiers[0]
    assert outcome().estimate is None


def test_advice_suits_the_run():
    assert "--folds" in outcome(val=right(1, 6)).verdicts[0].advice
    assert "--folds" not in outcome(out_of_fold=right(1, 6)).verdicts[0].advice
    findings = [verdict.finding for verdict in outcome([0.25], train=0.39, val=right(0.25, 8)).verdicts]
    assert "underfitted" in findings[-1]


def test_a_lucky_best_epoch_does_not_lift_the_interval_off_chance():
    val = right(0.75, 24)
    assert val.scores.interval[0] > 0.5
    found = outcome([0.5, 0.42, 0.75, 0.5, 0.54, 0.46], val=val).estimate
    assert (found.value, found.interval[0] < 0.5) == (0.75, True)
    assert outcome([0.5, 0.6, 0.75, 0.75], val=val).estimate.interval == val.scores.interval


@pytest.mark.parametrize(
    ("arguments", "finding"),
    [
        ({"accuracies": [0.82], "val": right(0.82, 100), "test": right(0.5, 100)}, "test images differ"),
        ({"val": evaluation([[148, 2], [46, 4]])}, "not clearly above the baseline"),
        ({"val": evaluation([[600, 0], [110, 90]])}, "mostly missed: b (45% found)"),
        ({"val": right(1, 6, shots=20)}, "too few groups"),
        ({"val": right(1, 100, exposure=Exposure.RELATED)}, "No held-out image is new"),
        ({"out_of_fold": right(0.8, 300)}, "More images"),
    ],
)
def test_the_verdict_names_the_main_problem_first(arguments, finding):
    verdicts = outcome(**arguments).verdicts
    assert finding in verdicts[0].finding
    assert not any("dropout" in verdict.advice or "No setting" in verdict.advice for verdict in verdicts)


def test_a_class_whose_answers_are_mostly_wrong_is_not_passed_over():
    assert "b (38% right)" in " ".join(v.finding for v in outcome(val=evaluation([[950, 31], [0, 19]])).verdicts)


@pytest.mark.parametrize(("count", "has_shifted"), [(4, False), (60, True)])
def test_many_unfamiliar_images_mean_that_the_data_has_shifted(count, has_shifted):
    test = right(0.99, 200)
    test.outputs["unfamiliar"] = np.arange(200) < count
    found = outcome(test=test)
    assert (found.to_json()["test"]["unfamiliar"], found.estimate.images) == (count, 200)
    assert ("shifted" in found.estimate.qualifiers[0]) == ("images differ" in found.verdicts[0].finding) == has_shifted


def test_the_suggested_confidence_gives_what_it_says():
    rng = np.random.default_rng(0)
    sureness = rng.uniform(0.5, 1, 3000) ** 0.3
    samples = [
        Sample(str(row), ("ab"[is_wrong],)) for row, is_wrong in enumerate((rng.random(3000) > sureness).tolist())
    ]
    outputs = {"probabilities": np.column_stack([sureness, 1 - sureness])}
    suggestions = Evaluation("any", TASK, samples, outputs, Groups.none(3000)).min_confidences
    assert [each.accuracy for each in suggestions] == [0.95, 0.99]
    for each in suggestions:
        found = Evaluation(
            "any", TASK, samples, outputs, Groups.none(3000), rules=TASK.rules(each.min_confidence)
        ).scores
        assert found.unsure / 3000 == pytest.approx(each.unsure)
        assert each.accuracy <= found.accuracy / (1 - each.unsure) < each.accuracy + 0.01
