"""Labels that a model disputes when it has not seen them: out-of-fold answers on pretrained features."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from cnncli.api.choosing import best_preset, nominal_gflops
from cnncli.config.loading import load_config
from cnncli.data import splits
from cnncli.data.images import Images, load_images
from cnncli.nn.builder import assemble, plan
from cnncli.nn.device import choose_device
from cnncli.nn.features import Extractor
from cnncli.nn.objective import Objective
from cnncli.runtime.errors import UserError
from cnncli.scoring.metrics import multi_hot
from cnncli.training.defaults import preprocessing_for
from cnncli.training.head import FOLDS, Examples, fit_linear

_PATIENCE = 120  # seconds
_TIMES_LIKELIER = 4  # than the given label, that another must be


def suspect_labels(
    thumbnails: Images, rows: np.ndarray, labels: np.ndarray, classes: list[str], group_id: np.ndarray, device_name: str
) -> list[tuple[int, str]]:
    """Rows and reasons, the surest first."""
    if len(np.unique(group_id[rows])) < FOLDS * len(classes):
        raise UserError(f"That takes at least {FOLDS} distinct images for each class.")
    device, labels, multi_label = choose_device(device_name), labels[rows], labels.ndim == 2
    side = int(np.median(thumbnails.facts["size"][rows].max(axis=1)))
    preset = best_preset(len(rows), side, _PATIENCE * nominal_gflops(device.type == "cuda"))
    config = load_config({"data": {"size": preset.size}, "model": [{"pretrained": preset.backbone}]})
    steps = plan(config.model, config.input_shape, len(classes), multi_label)
    model = assemble(steps, pretrained=True)
    preprocessing = replace(preprocessing_for(config), background=thumbnails.preprocessing.background)
    features = Extractor(model[:-1], steps[0].out_shape, load_images(thumbnails.paths, preprocessing), device).features(
        rows
    )

    objective, output = Objective(len(classes), multi_label), model[-1]
    fold = splits.folds(splits.strata(labels), group_id[rows], FOLDS, [0])
    assert isinstance(output, nn.Linear)
    logits = fit_linear(output, objective, Examples(torch.from_numpy(features.copy()), labels), fold)
    assert logits is not None
    probabilities = objective.probabilities(logits, objective.fit_temperature(logits, labels)).numpy()
    given = multi_hot(labels, len(classes))
    if multi_label:
        against = np.where(given, 1 - probabilities, probabilities)
        disputed, odds = against.argmax(axis=1), (against / (1 - against).clip(1e-9)).max(axis=1) / _TIMES_LIKELIER
    else:
        disputed, odds = probabilities.argmax(axis=1), probabilities.max(axis=1) / probabilities[given].clip(1e-9)

    def reason(row: int) -> str:
        name, share = classes[disputed[row]], probabilities[row, disputed[row]]
        if multi_label:
            return f"{'labelled' if given[row, disputed[row]] else 'not labelled'} {name}, which is {share:.0%} likely"
        return f"labelled {classes[labels[row]]}, looks like {name} ({share:.0%})"

    return [(int(rows[row]), reason(row)) for row in np.argsort(-odds) if odds[row] >= _TIMES_LIKELIER]
