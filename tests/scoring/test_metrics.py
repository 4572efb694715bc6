import json

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics

from cnncli.nn.losses import loss_for
from cnncli.runtime.task import MultiLabel, SingleLabel
from cnncli.scoring.metrics import by_threshold, epoch_figures, score
from cnncli.scoring.verdict import judge

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


@pytest.mark.parametrize("seed", range(4))
def test_the_figures_of_an_epoch_are_those_of_a_full_score(seed):
    rng = np.random.default_rng(seed)
    probabilities, classes = rng.dirichlet([1] * 4, 60), list("abcd")
    for task, targets, second in (
        (SingleLabel(classes), rng.choice([0, 1, 3], 60), "balanced_accuracy"),
        (MultiLabel(classes), rng.integers(-1, 2, (60, 4)), "map"),
    ):
        full = score(probabilities, targets, task).to_json()
        assert epoch_figures(probabilities, targets, task) == pytest.approx({k: full[k] for k in ("accuracy", second)})


@pytest.mark.parametrize("count", [30, 500, 501])
def test_errors_are_listed_for_any_number_of_classes_and_the_matrix_only_for_some(count):
    rng = np.random.default_rng(0)
    labels, said = rng.integers(count - 9, count, (2, 200))
    found = score(np.eye(count)[said], labels, SingleLabel([str(number) for number in range(count)]))
    matrix = metrics.confusion_matrix(labels, said, labels=range(count))
    errors = [(str(true), str(answer), matrix[true, answer]) for true, answer in np.argwhere(matrix) if true != answer]
    assert found.confused == sorted(errors, key=lambda error: -error[2])
    assert found.to_json().get("confusion") == (matrix.tolist() if count <= 500 else None)


@pytest.mark.parametrize("seed", range(4))
def test_single_label_figures_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    probabilities, labels = rng.dirichlet([1, 1, 1, 1, 0.001], 60), rng.integers(0, 3, 60)
    found, said = score(probabilities, labels, SingleLabel(list("abcde"))), probabilities.argmax(1)
    assert found.accuracy == pytest.approx(metrics.accuracy_score(labels, said))
    assert found.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, said))
    assert found.macro_f1 == pytest.approx(metrics.f1_score(labels, said, average="macro"))
    assert found.confusion == metrics.confusion_matrix(labels, said, labels=range(5)).tolist()
    expected = metrics.precision_recall_fscore_support(labels, said, labels=range(5), zero_division=0)
    np.testing.assert_allclose(
        [[c.precision, c.recall, c.f1, c.support] for c in found.per_class.values()], np.transpose(expected)
    )
    assert found.interval == pytest.approx(
        tuple(binomtest(int((labels == said).sum()), 60).proportion_ci(method="wilson"))
    )
    assert found.baseline == np.bincount(labels).max() / 60
    json.dumps(found.to_json(), allow_nan=False)


def test_multi_label_figures_match_scikit_learn_and_skip_labels_without_positives():
    rng = np.random.default_rng(0)
    probabilities, labels = rng.random((50, 4)).round(1), rng.random((50, 4)) < [0.3, 0.5, 0.1, 0]
    found = score(probabilities, labels, MultiLabel(list("abcd")))
    assert found.map == pytest.approx(metrics.average_precision_score(labels[:, :3], probabilities[:, :3]))
    assert found.accuracy == pytest.approx(metrics.accuracy_score(labels, probabilities >= 0.5))
    assert found.macro_f1 == pytest.approx(metrics.f1_score(labels, probabilities >= 0.5, average="macro"))
    json.dumps(found.to_json(), allow_nan=False)


def test_thresholds_include_one_that_catches_95_percent():
    rng = np.random.default_rng(0)
    positive = rng.random(2000) < 0.2
    probability = rng.beta(1 + 3 * positive, 2)
    rows = by_threshold(probability, positive)
    assert any(0.95 <= row["recall"] < 0.953 for row in rows)
    for row in rows:
        assert row["precision"] == pytest.approx(metrics.precision_score(positive, probability >= row["threshold"]))


def test_temperature_undoes_overconfidence_and_is_bounded():
    torch.manual_seed(0)
    true_logits, objective = 2 * torch.randn(4000, 3), loss_for(SingleLabel(list("abc")))
    labels = torch.multinomial(true_logits.softmax(1), 1)[:, 0].numpy()
    temperature = objective.fit_temperature(3 * true_logits, labels)
    assert temperature == pytest.approx(3, rel=0.1)
    errors = [
        score(objective.probabilities(3 * true_logits, t).numpy(), labels, objective.task).calibration_error
        for t in (1, temperature)
    ]
    assert errors[0] > 0.1 > 0.03 > errors[1]
    assert objective.fit_temperature(100 * true_logits, labels) == 5
    # Ten right answers are no ground for certainty.
    perfect = 3 * torch.eye(3)[labels[:10]]
    assert objective.probabilities(perfect, objective.fit_temperature(perfect, labels[:10])).max() < 0.96


@pytest.mark.parametrize(
    ("rule", "label"),
    [
        ({}, "a"),
        ({"min_confidence": 0.7}, None),
        ({"thresholds": {"c": 0.05}}, "c"),
        ({"thresholds": {"a": 0.9}}, "b"),
        ({"thresholds": {"c": 0.2}}, "a"),
    ],
)
def test_decisions(rule, label):
    task = SingleLabel(list("abc"))
    assert task.answer(None, np.array([0.6, 0.3, 0.1]), task.rules(**rule)).label == label


@pytest.mark.parametrize(
    ("losses", "train", "val", "finding", "key"),
    [
        ([0.6, 0.5, 0.7, 0.9], 1.0, 0.8, "overfitted:", "augment"),
        ([0.9, 0.8, 0.7, 0.6], 0.8, 0.8, "still improving", "train.epochs"),
        ([0.7, 0.6, 0.6, 0.6], 0.7, 0.7, "underfitted:", "model"),
        ([0.3, 0.1, 0.1, 0.1], 0.99, 0.98, "neither", "No setting"),
    ],
)
def test_verdicts(losses, train, val, finding, key):
    history = [{"val_loss": loss, "train_loss": 0.3, "train_accuracy": train, "val_accuracy": val} for loss in losses]
    labels = np.arange(100) % 2
    (verdict,) = judge(history, score(np.eye(2)[labels], labels, SingleLabel(["a", "b"])), has_backbone=False)
    assert finding in verdict.finding
    assert key in verdict.advice
