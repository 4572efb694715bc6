"""Labels that a model disputes when it has not seen them: out-of-fold answers on pretrained features."""

from dataclasses import replace

import numpy as np
import torch

from cnncli.config.loading import load_config
from cnncli.data import splits
from cnncli.data.images import Images, load_images
from cnncli.nn.device import choose_device
from cnncli.nn.features import Extractor
from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network, plan_layers
from cnncli.runtime.errors import UserError
from cnncli.runtime.task import UNCERTAIN, Task
from cnncli.training.auto import best_preset, nominal_gflops
from cnncli.training.head import FOLDS, Examples, fit_linear
from cnncli.training.plan import preprocessing_for

_PATIENCE = 120  # seconds
_TIMES_LIKELIER = 4  # than the given label, that another must be


def suspect_labels(
    thumbnails: Images, rows: np.ndarray, labels: np.ndarray, task: Task, group_id: np.ndarray, device_name: str
) -> list[tuple[int, str]]:
    """Rows and reasons, the surest first."""
    classes = task.classes
    if len(np.unique(group_id[rows])) < FOLDS * len(classes):
        raise UserError(f"That takes at least {FOLDS} distinct images for each class.")
    device, labels, multi_label = choose_device(device_name), labels[rows], labels.ndim == 2
    side = int(np.median(thumbnails.facts["size"][rows].max(axis=1)))
    preset = best_preset(len(rows), side, _PATIENCE * nominal_gflops(device.type == "cuda"))
    config = load_config({"data": {"size": preset.size}, "model": [{"pretrained": preset.backbone}]})
    network = Network(plan_layers(config.model, config.input_shape, task), pretrained=True)
    preprocessing = replace(preprocessing_for(config), background=thumbnails.preprocessing.background)
    features = Extractor(
        network.encoder, network.encoded_shape, load_images(thumbnails.paths, preprocessing), device
    ).features(rows)

    loss, fold = loss_for(task), splits.folds(task.strata(labels), group_id[rows], FOLDS, [0])
    logits = fit_linear(Examples(torch.from_numpy(features.copy()), labels), loss, len(classes), fold).held_out_logits
    assert logits is not None
    probabilities = loss.probabilities(logits, loss.fit_temperature(logits, labels)).numpy()
    given = task.multi_hot(labels)
    if multi_label:
        against = np.where(given, 1 - probabilities, probabilities) * (labels != UNCERTAIN)
        disputed, odds = against.argmax(axis=1), (against / (1 - against).clip(1e-9)).max(axis=1) / _TIMES_LIKELIER
    else:
        disputed, odds = probabilities.argmax(axis=1), probabilities.max(axis=1) / probabilities[given].clip(1e-9)

    def reason(row: int) -> str:
        name, share = classes[disputed[row]], probabilities[row, disputed[row]]
        if multi_label:
            return f"{'labelled' if given[row, disputed[row]] else 'not labelled'} {name}, which is {share:.0%} likely"
        return f"labelled {classes[labels[row]]}, looks like {name} ({share:.0%})"

    return [(int(rows[row]), reason(row)) for row in np.argsort(-odds) if odds[row] >= _TIMES_LIKELIER]
