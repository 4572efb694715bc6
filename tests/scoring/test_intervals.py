import runpy

import numpy as np
import pytest
from helpers import ROOT
from scipy import stats
from sklearn import metrics

from cnncli.runtime.task import UNCERTAIN, MultiLabel, SingleLabel
from cnncli.scoring.intervals import Grouping, difference, share, share_interval, sign_test
from cnncli.scoring.metrics import score
from cnncli.scoring.ranking import Ranking


def answers(count, classes, seed=0):
    """Probabilities with ties, which are where ranking figures go wrong."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, classes, count)
    weights = rng.integers(1, 6, (count, classes)) + 2.0 * np.eye(classes)[labels]
    return weights / weights.sum(axis=1, keepdims=True), labels


@pytest.mark.parametrize("classes", [2, 4])
def test_auc_sensitivity_and_specificity_match_scikit_learn_and_scipy(classes):
    probabilities, labels = answers(120, classes)
    found = score(probabilities, labels, SingleLabel(list("abcd")[:classes]))
    shown = probabilities[:, 1] if classes == 2 else probabilities
    assert found.auc == pytest.approx(metrics.roc_auc_score(labels, shown, multi_class="ovr"))
    tables = metrics.multilabel_confusion_matrix(labels, probabilities.argmax(axis=1))
    for column, (figures, ((tn, fp), (fn, tp))) in enumerate(zip(found.per_class.values(), tables, strict=True)):
        assert figures.auc == pytest.approx(metrics.roc_auc_score(labels == column, probabilities[:, column]))
        for name, hits, misses in (("sensitivity", tp, fn), ("specificity", tn, fp), ("precision", tp, fp)):
            assert getattr(figures, name) == pytest.approx(hits / (hits + misses))
            wilson = stats.binomtest(int(hits), int(hits + misses)).proportion_ci(method="wilson")
            assert getattr(figures, f"{name}_interval") == pytest.approx(tuple(wilson))


def test_the_roc_curve_encloses_the_area_and_lies_on_scikit_learns():
    probabilities, labels = answers(90, 2)
    curve = Ranking(probabilities[:, 1], labels == 1, labels == 0, Grouping(np.arange(90))).roc()
    false, true, _ = metrics.roc_curve(labels, probabilities[:, 1], drop_intermediate=False)
    assert set(zip(*curve, strict=True)) <= set(zip(false.round(6), true.round(6), strict=True))
    assert metrics.auc(*curve) == pytest.approx(metrics.auc(false, true), abs=1e-5)


def test_uncertain_marks_count_in_no_figure():
    rng = np.random.default_rng(0)
    probabilities, marks = rng.random((80, 3)), rng.choice([0, 1, UNCERTAIN], (80, 3))
    found = score(probabilities, marks, MultiLabel(list("abc")))
    sure = [(marks[marks[:, c] >= 0, c], probabilities[marks[:, c] >= 0, c]) for c in range(3)]
    assert found.auc == pytest.approx(np.mean([metrics.roc_auc_score(*column) for column in sure]))
    assert found.map == pytest.approx(np.mean([metrics.average_precision_score(*column) for column in sure]))
    specificity = metrics.recall_score(sure[0][0], sure[0][1] >= 0.5, pos_label=0)
    assert found.per_class["a"].specificity == pytest.approx(specificity)


def test_the_spread_of_auc_and_ap_over_groups_matches_scipys_bootstrap():
    rng = np.random.default_rng(0)
    positive = (rng.random((150, 1)) < 0.4).repeat(4, axis=1)
    value = positive + rng.normal(size=(150, 1)) + 0.5 * rng.normal(size=(150, 4))
    ranking = Ranking(value.ravel(), positive.ravel(), ~positive.ravel(), Grouping(np.arange(600) // 4))
    references = {metrics.roc_auc_score: ranking.auc(), metrics.average_precision_score: ranking.average_precision()}
    for reference, figure in references.items():

        def resampled(rows, reference=reference):
            return reference(positive[rows].ravel(), value[rows].ravel())

        expected = stats.bootstrap([np.arange(150)], resampled, n_resamples=200, method="basic", random_state=0)
        assert np.linalg.norm(figure.influence) == pytest.approx(expected.standard_error, rel=0.12)


def test_repeating_each_image_does_not_narrow_the_interval():
    hits = np.arange(40) < 30
    low, high = share_interval(hits, np.arange(40))
    repeated = share_interval(hits.repeat(10), np.arange(400) // 10)
    assert low - 0.02 < repeated[0] <= low < high <= repeated[1] < high + 0.02
    assert share_interval(np.ones(60, bool), np.arange(60) // 6)[0] < 0.73  # ten right answers, not sixty


def test_a_paired_difference_matches_scipys_tests():
    rng, grouping = np.random.default_rng(0), Grouping(np.arange(400))
    before = rng.random(400) < 0.7
    after = np.where(rng.random(400) < 0.2, rng.random(400) < 0.9, before)
    found = difference(share(before, grouping), share(after, grouping))
    expected = stats.ttest_rel(after.astype(float), before.astype(float)).confidence_interval()
    assert found.interval == pytest.approx(tuple(expected), abs=1e-3)
    exact = stats.binomtest(int((after & ~before).sum()), int((after != before).sum()))
    assert sign_test(before, after, grouping) == pytest.approx(exact.pvalue)


@pytest.mark.parametrize("sizes", ["six", "uneven"])
def test_intervals_cover_the_truth_in_a_simulation_with_groups(sizes):
    coverage = runpy.run_path(str(ROOT / "scripts/benchmarks/coverage_of_intervals.py"))["coverage"]
    assert min(coverage(40, sizes, skill=1.5, shared=0.9, trials=400).values()) >= 0.92


def test_a_cross_validated_score_on_random_labels_covers_chance_only_once_widened():
    coverage = runpy.run_path(str(ROOT / "scripts/benchmarks/coverage_of_intervals.py"))["coverage_out_of_fold"]
    plain, widened = coverage(30, skill=0, trials=300)
    assert plain < 0.92 <= widened
