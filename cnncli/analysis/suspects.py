"""Labels that a model disputes when it has not seen them: out-of-fold answers on pretrained features."""

from dataclasses import replace

import numpy as np
import torch

from cnncli.config.loading import load_config
from cnncli.data.images import Images, load_images
from cnncli.nn import backbones, cameras
from cnncli.nn.device import choose_device, to_device
from cnncli.nn.features import Extractor, fit_pooling
from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network, plan_layers
from cnncli.runtime.errors import UserError
from cnncli.runtime.task import UNCERTAIN, Task
from cnncli.training.auto import backbone_layer, best_preset, nominal_gflops
from cnncli.training.blend import Evidence, fit_blend
from cnncli.training.candidates import candidates_for
from cnncli.training.head import FOLDS

_PATIENCE = 120  # seconds
_TIMES_LIKELIER = 4  # than the given label, that another must be


def suspect_labels(
    thumbnails: Images, rows: np.ndarray, labels: np.ndarray, task: Task, group_id: np.ndarray, device_name: str
) -> list[tuple[int, str]]:
    """Those of the `rows` whose `labels` look wrong, with reasons, the surest first.

    `thumbnails` says how the images are read, and images with one `group_id` are never judged by each other.
    """
    classes = task.classes
    if len(np.unique(group_id[rows])) < FOLDS * len(classes):
        raise UserError(f"That takes at least {FOLDS} distinct images for each class.")
    labels, multi_label = labels[rows], labels.ndim == 2
    probabilities = _held_out_answers(thumbnails, rows, labels, task, group_id[rows], choose_device(device_name))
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


def _held_out_answers(
    thumbnails: Images, rows: np.ndarray, labels: np.ndarray, task: Task, group_id: np.ndarray, device: torch.device
) -> np.ndarray:
    """Probabilities from the features and the head that `cnn train DATA` uses, which then finds them in the cache."""
    side = int(np.median(thumbnails.facts["size"][rows].max(axis=1)))
    name, size, _ = best_preset(len(rows), side, _PATIENCE * nominal_gflops(device.type == "cuda"))
    layer = backbone_layer(name, len(rows), len(task.classes))
    layer["pretrained"].setdefault("pooling", ["token"])  # on very many images or classes, just the embedding
    config = load_config({"data": {"size": size}, "model": [layer]})
    assert config.backbone
    network = Network(plan_layers(config.model, config.input_shape, task), pretrained=True)
    to_device(network, device)
    resample = backbones.settings_of(config.backbone).interpolation
    preprocessing = replace(thumbnails.preprocessing, height=size, width=size, resample=resample)
    images = load_images(thumbnails.sources, preprocessing)
    fit_pooling(network, images, rows)
    extractor, copied = Extractor(network.encoder, network.encoded_shape, images, device), cameras.copied(images, rows)
    features, copies = torch.tensor(extractor.features(rows)), torch.tensor(extractor.of_copies(rows[copied]))
    loss = loss_for(task)
    blend = fit_blend(Evidence(features, labels, group_id, copies, copied), candidates_for(network.backbone), loss)
    return loss.probabilities(blend.held_out_logits).numpy()
