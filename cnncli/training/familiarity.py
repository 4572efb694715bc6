"""Fitting a trained model's measure of familiarity, with its cut set on groups of images that the fit has not seen."""

import numpy as np
import torch
from torch import Tensor

from cnncli.config.schema import Train
from cnncli.nn import cameras
from cnncli.nn.device import to_device
from cnncli.nn.familiarity import Familiarity, directions, fit_basis, strangeness
from cnncli.nn.features import Extractor
from cnncli.runs.model import Model
from cnncli.training.finish import Trained

_FOLDS = 5
_MOST_IMAGES = 2000
_MOST_THROUGH_A_BACKBONE, _FEWEST = 300, 48  # where its features are not in the cache
_SECONDS_UNDER_A_BUDGET = 1.5
_OWN_SHARE, _CHANGED_SHARE = 0.985, 0.95  # of held-out images, and of their changed copies, that must be familiar
_MANY_GROUPS = 50
_MOST_STRAYS = 0.03
_NEAR_RANDOM = 0.045  # strangers lie within this of the strangeness of a random direction


def add_familiarity(model: Model, trained: Trained, settings: Train) -> np.ndarray | None:
    """Fit it, and store it in the model's file. Returns which validation images are unfamiliar, if it saw them all."""
    network, dataset, is_frozen = model.network, trained.dataset, settings.finetune == "frozen"
    extractor = Extractor(
        network.encoder,
        network.encoded_shape,
        dataset.images,
        torch.device(trained.device),
        precision=settings.precision,
    )
    rows, val = _rows_to_fit(model, trained, extractor, is_frozen), dataset.rows["val"]
    copied = cameras.copied(dataset.images, rows)
    if trained.val_probabilities is None and not is_frozen:
        val = val[cameras.by_content(dataset.images, val, len(rows) // 2)]
    features = [
        extractor.features(rows),
        extractor.of_copies(rows[copied]),
        *([extractor.features(val)] if len(val) else []),
    ]
    to_device(network, torch.device("cpu"))
    with torch.no_grad():
        own, changed, *held_out = (directions(network, torch.from_numpy(np.array(part))) for part in features)
    groups = dataset.group_id[rows]
    # An encoder that was trained on these images has drawn them closer together than new ones will be.
    familiarity = fit_familiarity(
        own, groups, changed, groups[copied], None if is_frozen or not held_out else held_out[0]
    )
    model.store_familiarity(familiarity)
    return familiarity(held_out[0]).numpy() if len(val) == len(dataset.rows["val"]) > 0 else None


def fit_familiarity(
    own: Tensor, groups: np.ndarray, changed: Tensor, changed_groups: np.ndarray, held_out: Tensor | None = None
) -> Familiarity:
    """From the directions of training images and of `changed` copies of them, each with its group.

    `held_out` are those of images that the encoder has not been trained on.
    """
    everything, (distinct, numbers) = (
        torch.cat([own, changed]),
        np.unique([*groups, *changed_groups], return_inverse=True),
    )
    fold = torch.from_numpy(np.random.default_rng(0).permutation(len(distinct))[numbers] % _FOLDS)
    basis, scores = fit_basis(everything), torch.ones(len(everything))
    for number in fold.unique() if len(distinct) > 1 else ():
        scores[fold == number] = strangeness(everything[fold == number], fit_basis(everything[fold != number]))
    usual = [scores[: len(own)].quantile(_OWN_SHARE), scores[len(own) :].quantile(_CHANGED_SHARE)]
    usual += [] if held_out is None else [strangeness(held_out, basis).quantile(_OWN_SHARE)]
    high = max(map(float, usual))
    # A margin, for which there is room where the images are much alike. Few groups say little of the tail, so it grows.
    margin = min(high / 2, 0.15 * (1 - high) ** 3) * (1 + 2 * max(0, 1 - len(distinct) / _MANY_GROUPS))
    # Data holds a few strays, and the cut must not follow them out to where any image at all would pass.
    at_random = 1 - basis.shape[1] / basis.shape[0]
    ceiling = max(at_random - _NEAR_RANDOM, float(scores.quantile(1 - _MOST_STRAYS)))
    cut = min(high + margin, ceiling) if len(distinct) >= _MANY_GROUPS else high + margin
    return Familiarity(basis, torch.tensor(cut + 1e-4))  # the last term is above any rounding


def _rows_to_fit(model: Model, trained: Trained, extractor: Extractor, is_frozen: bool) -> np.ndarray:
    rows, count, clock = trained.dataset.rows["train"], _MOST_IMAGES, trained.clock
    if not model.network.has_backbone:
        count //= 2
    elif not is_frozen:
        affordable = _SECONDS_UNDER_A_BUDGET / clock.forward_pass if clock.forward_pass else np.inf
        count = int(np.clip(affordable, _FEWEST, _MOST_THROUGH_A_BACKBONE))
    elif clock.budget and (cached := rows[~extractor.is_missing(rows)]).size:  # time may have allowed only some
        rows = cached
    return np.sort(rows[cameras.by_content(trained.dataset.images, rows, count)])
