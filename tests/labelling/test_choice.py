"""The head and the choice of images, against slow and plain references."""

import numpy as np
from sklearn.linear_model import Ridge

from cnncli.labelling.choice import most_informative
from cnncli.labelling.head import PENALTY, Head, with_bias
from cnncli.labelling.space import Space, unit_length

RNG = np.random.default_rng(0)
VECTORS = unit_length(RNG.normal(size=(90, 8)))
MULTI_HOT = VECTORS[:, :3] == VECTORS[:, :3].max(axis=1, keepdims=True)


def test_the_head_is_ridge_regression_in_which_a_group_counts_once_and_never_scores_itself():
    vectors, multi_hot, group_id = VECTORS[:30], MULTI_HOT[:30], RNG.integers(0, 12, 30)
    head, weights = Head(vectors, multi_hot, group_id, multi_label=False), 1 / np.bincount(group_id)[group_id]

    def reference(fitted):
        ridge = Ridge(PENALTY, fit_intercept=False).fit(with_bias(vectors[fitted]), multi_hot[fitted], weights[fitted])
        return ridge.predict(with_bias(vectors))

    np.testing.assert_allclose(head.scores(vectors), reference(group_id >= 0), atol=1e-4)
    for group in set(group_id):
        own = group_id == group
        np.testing.assert_allclose(head.out_of_fold[own], reference(~own)[own], atol=1e-4)


def test_no_label_is_suggested_only_once_an_image_has_none():
    doubtful, with_none = np.array([[0.1, 0.4, 0.2]]), MULTI_HOT & (np.arange(90) > 0)[:, None]
    heads = [Head(VECTORS, labels, np.arange(90), multi_label=True) for labels in (MULTI_HOT, with_none)]
    assert [head.decisions(doubtful).tolist() for head in heads] == [[[False, True, False]], [[False, False, False]]]


def test_each_pick_is_the_best_under_the_covariance_worked_out_afresh():
    head, rest = Head(VECTORS[:10], MULTI_HOT[:10], np.arange(10), multi_label=False), VECTORS[10:]
    doubt, inputs = np.exp(-head.margins(head.scores(rest)) / 0.4), with_bias(rest).astype(float)
    expected = []
    for _ in range(8):
        known = np.vstack([with_bias(VECTORS[:10]), inputs[expected]])
        covariance = inputs @ np.linalg.inv(np.eye(9) + known.T @ known / PENALTY) @ inputs.T
        gains = covariance**2 @ doubt / (covariance.diagonal() + PENALTY) * np.sqrt(doubt)
        gains[expected] = 0
        expected.append(int(gains.argmax()))
    assert most_informative(head, rest, 8, RNG).tolist() == expected


def test_copies_of_a_doubtful_image_do_not_fill_the_screen():
    head = Head(VECTORS[:10], MULTI_HOT[:10], np.arange(10), multi_label=False)
    best = 10 + most_informative(head, VECTORS[10:], 1, RNG)[0]
    picks = most_informative(head, np.vstack([VECTORS[[best] * 6], VECTORS[10:]]), 6, RNG)
    assert (picks < 6).sum() <= 2


def test_embeddings_do_not_depend_on_how_the_features_arrived():
    views = [RNG.normal(size=(50, width)).astype(np.float32) for width in (6, 40)]
    at_once, in_parts = Space(50), Space(50)
    at_once.add(np.arange(50), views)
    for rows in np.split(np.arange(50), [1, 1, 20]):
        in_parts.add(rows, [view[rows] for view in views])
    np.testing.assert_allclose(at_once.embeddings.vectors, in_parts.embeddings.vectors, atol=1e-5)
