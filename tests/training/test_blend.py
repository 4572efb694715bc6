import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score

from cnncli.nn.backbones import Slot
from cnncli.nn.losses import loss_for
from cnncli.runtime.task import UNCERTAIN, MultiLabel, SingleLabel
from cnncli.training.blend import Evidence, fit_blend
from cnncli.training.candidates import Candidate
from cnncli.training.probe import fit_probe
from cnncli.training.ridge import fit_ridge, principal_components

WIDTH = 20
DEEP, SHALLOW = Slot(2, "token", range(WIDTH)), Slot(1, "mean", range(WIDTH, 2 * WIDTH))
CANDIDATES = [Candidate((DEEP,), False), Candidate((DEEP, SHALLOW), False), Candidate((SHALLOW,), True)]
TWO = loss_for(SingleLabel(["a", "b"]))


def made(labels, deep, shallow, seed=0):
    """Noise, in which the first column of each slot is moved by so much for the second class."""
    values = np.random.default_rng(seed).normal(size=(len(labels), 2 * WIDTH))
    values[:, [0, WIDTH]] += np.outer(labels, [deep, shallow])
    return torch.tensor(values).float()


def evidence(values, labels, group_id=None, copies=None):
    copies = values[:0] if copies is None else copies
    return Evidence(
        values, labels, np.arange(len(labels)) if group_id is None else group_id, copies, np.arange(len(copies))
    )


def accuracy(blend, values, labels):
    return ((values @ blend.weight.T + blend.bias).argmax(1).numpy() == labels).mean()


@pytest.mark.parametrize("width", [6, 90])
def test_ridge_answers_for_a_group_as_scikit_learn_does_without_it(width):
    rng = np.random.default_rng(0)
    inputs, targets, group_id = (
        rng.normal(size=(40, width)) / width**0.5,
        rng.normal(size=(40, 3)),
        rng.integers(0, 15, 40),
    )
    inputs -= inputs.mean(0)
    components = principal_components(torch.tensor(inputs).float())
    fit = fit_ridge(components.scores, torch.tensor(targets).float(), group_id, (0.3,))
    np.testing.assert_allclose(components.to_inputs(fit.weight).T, Ridge(0.3).fit(inputs, targets).coef_, atol=1e-3)
    for held in (group_id == group for group in np.unique(group_id)):
        expected = Ridge(0.3).fit(inputs[~held], targets[~held]).predict(inputs[held])
        np.testing.assert_allclose(fit.held_out[held], expected, atol=1e-3)


def test_past_the_limit_of_components_the_weights_still_give_the_fitted_outputs():
    torch.manual_seed(0)
    inputs = torch.randn(1600, 30) @ torch.randn(30, 1550) / 215
    inputs -= inputs.mean(0)
    targets, components = inputs[:, :2] * 40, principal_components(inputs)
    fit = fit_ridge(components.scores, targets, np.arange(1600))
    torch.testing.assert_close(inputs @ components.to_inputs(fit.weight) + fit.bias, targets, atol=0.02, rtol=0)


def test_choosing_among_many_heads_does_not_flatter_random_labels_of_related_images():
    slots = [Slot(2, "token", range(start, start + 10)) for start in range(0, 120, 10)]
    scores = []
    for rng in map(np.random.default_rng, range(12)):
        group_id = np.arange(120) // 2
        values = torch.tensor(rng.normal(size=(60, 120))[group_id] + 0.1 * rng.normal(size=(120, 120))).float()
        labels = (rng.permutation(60) % 2)[group_id]
        blend = fit_blend(evidence(values, labels, group_id), [Candidate((slot,), False) for slot in slots], TWO)
        scores.append((blend.held_out_logits.argmax(1).numpy() == labels).mean())
    assert np.mean(scores) < 0.57


@pytest.mark.parametrize(
    ("count", "deep", "shallow", "needs_deep"),
    [(300, 3, 0, True), (300, 0, 3, False), (1300, 0, 3, False), (40, 0, 3, True)],
)
def test_the_deep_block_is_dropped_only_where_enough_images_show_it_useless(count, deep, shallow, needs_deep):
    labels = np.arange(count) % 2
    blend = fit_blend(evidence(made(labels, deep, shallow), labels), CANDIDATES, TWO)
    assert (DEEP in blend.slots) == needs_deep == bool(blend.weight[:, :WIDTH].any())
    assert accuracy(blend, made(labels, deep, shallow, seed=1), labels) > (0.85 if count > 100 else 0.6)


def test_a_head_that_saw_changed_copies_survives_another_camera():
    labels = np.arange(300) % 2
    values, changed = made(labels, 3, 5), made(labels, 3, 5, seed=1)
    copies = values[:40].clone()
    copies[:, WIDTH] += torch.linspace(-8, 8, 40)[torch.randperm(40, generator=torch.manual_seed(0))]
    changed[:, WIDTH] += 6
    without, seen = (fit_blend(evidence(values, labels, copies=c), CANDIDATES[:2], TWO) for c in (None, copies))
    assert accuracy(seen, changed, labels) > accuracy(without, changed, labels) + 0.1


def test_copies_are_dropped_where_the_change_is_what_the_classes_are_about():
    labels = np.arange(120) % 2
    values = made(labels, 8, 0)
    copies = values[:60].clone()
    copies[:, 0] = 8 - copies[:, 0]
    blend = fit_blend(evidence(values, labels, copies=copies), CANDIDATES[:1], TWO)
    assert accuracy(blend, made(labels, 8, 0, seed=1), labels) > 0.99


def test_class_weights_raise_the_recall_of_a_rare_class():
    labels = (np.arange(400) % 10 == 0).astype(np.int64)
    found = evidence(made(labels, 2, 0), labels)
    plain, weighted = (fit_blend(found, CANDIDATES[:1], loss) for loss in (TWO, TWO.balanced(labels)))
    rare = made(np.ones(400), 2, 0, seed=1)
    assert accuracy(weighted, rare, 1) > accuracy(plain, rare, 1) + 0.1


def test_rare_and_uncertain_labels_get_calibrated_answers():
    rng = np.random.default_rng(0)
    truth = (rng.random((1000, 3)) < [0.5, 0.1, 0.05]).astype(np.int8)
    values = torch.tensor(rng.normal(size=(1000, 2 * WIDTH)) + 3 * truth @ np.eye(3, 2 * WIDTH)).float()
    labels = np.where(rng.random((500, 3)) < 0.1, UNCERTAIN, truth[:500]).astype(np.int8)
    blend = fit_blend(evidence(values[:500], labels), CANDIDATES, loss_for(MultiLabel(list("abc"))))
    probabilities = (values[500:] @ blend.weight.T + blend.bias).sigmoid().numpy()
    assert average_precision_score(truth[500:], probabilities) > 0.8
    np.testing.assert_allclose(probabilities.mean(0), truth[500:].mean(0), atol=0.03)


def test_one_image_of_each_class_is_enough_for_a_head():
    labels = np.arange(2)
    values = made(labels, 5, 5)
    assert accuracy(fit_blend(evidence(values, labels, copies=values + 0.1), CANDIDATES, TWO), values, labels) == 1


@pytest.mark.parametrize("candidates", [CANDIDATES[:1], []])
def test_a_models_suggestions_train_the_head_but_give_no_label_away(candidates):
    rng = np.random.default_rng(0)
    values, labels = torch.tensor(rng.normal(size=(400, WIDTH))).float(), rng.integers(0, 2, 400)
    labels[30:] = Ridge(1).fit(values[:30], 2 * labels[:30] - 1).predict(values[30:]) > 0
    probe = fit_probe(evidence(values, labels), np.arange(400) < 30, candidates, TWO, 2, 0)
    assert (probe.held_out_logits.argmax(1).numpy() == labels[:30]).mean() < 0.7
    assert accuracy(probe, values, labels) > 0.9


def test_a_class_of_two_images_is_not_made_likely_where_the_others_overlap():
    labels = np.append(np.arange(300) % 2, [2, 2])
    loss = loss_for(SingleLabel(list("abc"))).balanced(labels)
    blend = fit_blend(evidence(made(labels % 2, 0.7, 0), labels), CANDIDATES[:1], loss)
    assert (made(labels % 2, 0.7, 0, seed=1) @ blend.weight.T + blend.bias).softmax(1)[:, 2].mean() < 0.05
