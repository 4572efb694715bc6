"""Why a model gave its answer: where it looked, and the image's way through it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cnncli.nn.attribution import (
    COVERED_SHARE,
    Heat,
    covered,
    evidence,
    grad_cam,
    interpolation,
    keeping_stages,
    log_odds,
    textbook_order,
)
from cnncli.nn.device import as_images
from cnncli.nn.network import Network
from cnncli.reports.contact_sheets import Strip, bars, coloured, contact_sheet, encoded
from cnncli.runs.model import Model, ModelSource, find_model
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.pixels import Preprocessing, Source, each_image, load
from cnncli.runtime.prediction import Prediction

_SHOWN_SIDE, _SHOWN_MAPS, _SHOWN_STAGES = 500, 14, 7
_CLEAR_FALL = 0.9  # a probability must fall below this share of its value to count as lowered


@dataclass(frozen=True)
class Covering:
    """A test of the heat map: the class's probability once the hottest tenth of the image is covered."""

    marked: float
    random: float  # the mean with regions of the same shape at other places


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    label: str  # the class that is explained
    grid: Heat | None  # plain Grad-CAM on the last maps, as textbooks have it; None for a network without maps
    heat: np.ndarray  # the evidence from 0 to 1, over the upright original scaled to 500 pixels
    picture: Image.Image
    peak: tuple[int, int]  # x and y of the hottest place, in the upright original's pixels
    covering: Covering

    def __repr__(self) -> str:
        return f"Explanation({self.label!r}, {self.prediction.probabilities[self.label]:.1%}, peak={self.peak})"

    def _repr_png_(self) -> bytes:
        return encoded(self.picture)


@overload
def explain(image: Source, *, model: ModelSource = None, label: str | None = None) -> Explanation: ...  # type: ignore[overload-overlap]
@overload
def explain(image: Iterable[Source], *, model: ModelSource = None, label: str | None = None) -> list[Explanation]: ...
def explain(
    image: Source | Iterable[Source], *, model: ModelSource = None, label: str | None = None
) -> Explanation | list[Explanation]:
    """Where the evidence for a class lies, in one picture with the feature maps.

    Args:
        image: A path, a file's bytes, a Pillow image or an array. Several of them give a list.
        model: A run, a model file or a loaded model; by default the newest finished run.
        label: The class to explain; by default each image's likeliest.
    """
    opened, images = find_model(model, "cpu"), each_image(image)
    explanations = [_explain(source, opened, label) for source in images]
    return explanations if images is image else explanations[0]


def _explain(source: Source, model: Model, label: str | None) -> Explanation:
    network, card = model.network, model.card
    (prediction,) = model.predict([source])
    label = next(iter(prediction.top(1))) if label is None else label
    index = card.task.index(label)
    pixels, size, _ = load(source, card.preprocessing)
    height, width = (max(1, round(side * _SHOWN_SIDE / max(size))) for side in size[::-1])
    original = load(source, replace(card.preprocessing, height=height, width=width, resize="squash")).pixels
    image = as_images(pixels[None]).to(network.device)

    on_input = evidence(network, image, log_odds(index, exclusive=not card.multi_label))
    copies = (255 * covered(image, on_input)).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    marked, *elsewhere = model.outputs(copies)[PROBABILITIES][:, index].tolist()
    covering = Covering(marked, float(np.mean(elsewhere)))
    heat = _on_original(on_input, card.preprocessing, size, (height, width))
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    peak = int((column + 0.5) * size[0] / width), int((row + 0.5) * size[1] / height)
    # Grad-CAM is of the class's own logit, which one logistic unit gives only as log-odds.
    grid = grad_cam(network, image, log_odds(index, exclusive=network.layers[-1].out_shape[0] < len(card.classes)))
    caveat = " (unreliable: this image is unlike any that the model was trained on)" if prediction.unfamiliar else ""
    strips = [
        _heat_strip(original, heat, label, prediction.probabilities[label], covering),
        Strip("What the network gets", [pixels]),
        *_way_through(network, image),
        Strip("Probabilities" + caveat, [bars(prediction.top(5))], side=500),
    ]
    return Explanation(prediction, label, grid, heat, contact_sheet(strips, columns=_SHOWN_MAPS), peak, covering)


def _heat_strip(original: np.ndarray, heat: np.ndarray, label: str, probability: float, covering: Covering) -> Strip:
    """The picture claims to show the evidence only if covering the marked region bears that out."""
    opacity = (0.15 + 0.45 * heat)[..., None]
    overlay = (original * (1 - opacity) + coloured(heat, "turbo") * opacity).astype(np.uint8)
    title = f"Where the evidence for '{label}' lies"
    if not covering.marked < _CLEAR_FALL * min(probability, covering.random):
        title = f"No one region decides '{label}': covering the hottest changes little more than covering another"
    test = f"With the hottest {COVERED_SHARE:.0%} covered: {covering.marked:.1%}. Elsewhere: {covering.random:.1%}"
    return Strip(title, [original, overlay], [f"{label}: {probability:.1%}", test], side=_SHOWN_SIDE)


def _on_original(
    heat: np.ndarray, preprocessing: Preprocessing, size: tuple[int, int], shown: tuple[int, int]
) -> np.ndarray:
    """Heat over the network's input, moved onto the original through whatever padding or cropping lay between."""
    scaled = preprocessing.scaled_size(*size)[::-1]
    for axis, side in enumerate(preprocessing.shape[:2]):
        places = (np.arange(shown[axis]) + 0.5) / shown[axis] * scaled[axis] + (side - scaled[axis]) / 2
        weights = interpolation(np.arange(side) + 0.5, places)
        weights[(places < 0) | (places > side)] = 0  # cropped away, and so never seen
        heat = (weights @ heat).T
    return heat


@torch.no_grad()
def _way_through(network: Network, image: Tensor) -> list[Strip]:
    values = network.normalize(image)
    stages = _backbone_stages(network, values) if network.has_backbone else []
    for _, name, module in () if network.has_backbone else textbook_order(network):
        values = module(values)
        if values.ndim == 4 and not name.endswith(("_pad", "_norm")):
            stages.append((name.replace("_activation", ", after its activation"), values))
    if len(stages) > _SHOWN_STAGES:  # the first block in full, then the others evenly
        stages = stages[:3] + [stages[int(n)] for n in np.linspace(3, len(stages) - 1, _SHOWN_STAGES - 3)]
    strips = []
    if first := next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None):
        filters = first.weight[:_SHOWN_MAPS]
        tiles = (127.5 + 127.5 * filters / filters.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12)).byte()
        title = f"The first layer's filters ({len(filters)} of {len(first.weight)})"
        strips.append(Strip(title, list(tiles.permute(0, 2, 3, 1).cpu().numpy()), side=64))
    for name, maps in stages:
        shown = maps[0, :_SHOWN_MAPS]
        shades = 0.5 + 0.5 * shown / shown.abs().amax((1, 2), keepdim=True).clamp(min=1e-12)
        title = f"{name}: {maps.shape[1]} maps of {maps.shape[2]}×{maps.shape[3]}"
        title += " (red is positive, blue negative)" if maps is stages[0][1] else ""
        strips.append(Strip(title, list(coloured(shades.cpu().numpy(), "RdBu_r")), side=64))
    return strips


def _backbone_stages(network: Network, images: Tensor) -> list[tuple[str, Tensor]]:
    """The first convolution, activation and pooling that the backbone runs, and its last maps."""
    found: dict[str, Tensor] = {}
    kinds = {
        "first convolution": nn.Conv2d,
        "after the first activation": (nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish),
        "after the first pooling": nn.MaxPool2d,
    }

    def note(module: nn.Module, _: object, output: object) -> None:
        for name, kind in kinds.items():
            is_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] * output.shape[3] > 1
            if is_map and name not in found and isinstance(module, kind):  # type: ignore[arg-type]
                found[name] = output.clone()  # type: ignore[attr-defined]  # a later module may change it in place

    outputs: dict[str, Tensor] = {}
    with nn.modules.module.register_module_forward_hook(note), keeping_stages(network, outputs):
        network.backbone(images)
    last = [("the backbone's last maps", network.backbone.as_maps(maps)) for maps in [*outputs.values()][-1:]]
    return [*found.items(), *last]
