"""Why a model gave its answer: where it looked, and the image's way through it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cnncli.nn.attribution import Heat, grad_cam, textbook_order
from cnncli.nn.backbones import Backbone
from cnncli.nn.device import as_images
from cnncli.nn.inference import ClassifierGraph, TorchEngine
from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network
from cnncli.reports.contact_sheets import Strip, bars, coloured, contact_sheet
from cnncli.runs.model import ModelSource, find_model
from cnncli.runtime.engine import PROBABILITIES
from cnncli.runtime.pixels import Preprocessing, Source, load
from cnncli.runtime.prediction import Prediction

_SHOWN_SIDE, _SHOWN_MAPS, _SHOWN_STAGES = 500, 14, 7


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    label: str  # the class that is explained
    grid: Heat | None  # None for a network without convolutions
    heat: np.ndarray | None  # from 0 to 1, over the upright original scaled to 500 pixels
    picture: Image.Image


def explain(image: Source, *, model: ModelSource = None, label: str | None = None) -> Explanation:
    """Grad-CAM, in one picture with the feature maps.

    Args:
        image: A path, a file's bytes, a Pillow image or an array.
        model: A run, a model file or a loaded model; by default the newest finished run.
        label: The class to explain; by default the likeliest.
    """
    found = find_model(model, "cpu")
    network, card, task = found.network, found.card, found.card.task
    pixels, (width, height), _ = load(image, card.preprocessing)
    in_torch = TorchEngine(ClassifierGraph(network, card), card.preprocessing, torch.device("cpu"))
    prediction = task.answer(None, in_torch(pixels[None])[PROBABILITIES][0], task.rules())
    label = next(iter(prediction.top(1))) if label is None else label
    grid = grad_cam(network, as_images(pixels[None]), loss_for(task), task.index(label))

    scale = _SHOWN_SIDE / max(width, height)
    shown = max(1, round(height * scale)), max(1, round(width * scale))
    original = load(
        image, replace(card.preprocessing, height=shown[0], width=shown[1], color="rgb", resize="squash")
    ).pixels
    heat = None if grid is None else _spread(grid, card.preprocessing, (width, height), shown)
    if grid is None or heat is None:
        top = Strip("The image (a network without convolutions has no Grad-CAM)", [original], side=_SHOWN_SIDE)
    else:
        cover = (0.15 + 0.45 * heat)[..., None]
        overlay = (original * (1 - cover) + coloured(heat, "turbo") * cover).astype(np.uint8)
        title = f"Where the evidence for '{label}' lies (Grad-CAM on {grid.layer})"
        top = Strip(title if heat.any() else f"No region speaks for '{label}'", [original, overlay], side=_SHOWN_SIDE)
    probabilities = Strip("Probabilities", [bars(prediction.top(5))], side=500)
    strips = [top, Strip("What the network gets", [pixels]), *_way_through(network, pixels), probabilities]
    return Explanation(prediction, label, grid, heat, contact_sheet(strips, columns=_SHOWN_MAPS))


def _spread(grid: Heat, preprocessing: Preprocessing, size: tuple[int, int], shown: tuple[int, int]) -> np.ndarray:
    """The grid interpolated over the original, through whatever padding or cropping lay between them."""
    heat, scaled = grid.values, preprocessing.scaled_size(*size)[::-1]
    for axis, centres in enumerate((grid.rows, grid.columns)):
        side = preprocessing.shape[axis]
        places = (np.arange(shown[axis]) + 0.5) / shown[axis] * scaled[axis] + (side - scaled[axis]) / 2
        weights = np.stack([np.interp(places, centres, row) for row in np.eye(len(centres))], axis=1)
        weights[(places < 0) | (places > side)] = 0  # cropped away, and so never seen
        heat = (weights @ heat).T
    return heat


@torch.no_grad()
def _way_through(network: Network, pixels: np.ndarray) -> list[Strip]:
    values = network.normalize(as_images(pixels[None]))
    stages = _backbone_stages(network.backbone, values) if network.has_backbone else []
    for _, name, module in textbook_order(network) if not stages else ():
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
        strips.append(Strip(title, list(tiles.permute(0, 2, 3, 1).numpy()), side=64))
    for name, maps in stages:
        shown = maps[0, :_SHOWN_MAPS]
        shades = 0.5 + 0.5 * shown / shown.abs().amax((1, 2), keepdim=True).clamp(min=1e-12)
        title = f"{name}: {maps.shape[1]} maps of {maps.shape[2]}×{maps.shape[3]}"
        title += " (red is positive, blue negative)" if maps is stages[0][1] else ""
        strips.append(Strip(title, list(coloured(shades.numpy(), "RdBu_r")), side=64))
    return strips


def _backbone_stages(backbone: Backbone, images: Tensor) -> list[tuple[str, Tensor]]:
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

    with nn.modules.module.register_module_forward_hook(note):
        last = backbone.as_maps(backbone.features(images))
    return [*found.items(), ("the backbone's last layer", last)]
