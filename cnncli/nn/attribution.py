"""Looking inside a network: the maps after each layer, and which places speak for a class.

docs/explaining.md has the method and its measurements.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cnncli.layers import kinds
from cnncli.layers.base import LayerPlan, window_of
from cnncli.nn.network import Network

COVERED_SHARE = 0.1

Score = Callable[[Tensor], Tensor]  # from logits to one number for each image

# The views that `evidence` averages: how sharp each is (1 is the image itself), and its shift down and across as a
# share of the side. The shifts place a feature more finely than one cell of a layer's grid can.
_VIEWS = (0.25, -0.022, -0.009), (0.5, 0.009, -0.022), (0.75, 0.022, 0.009), (1.0, -0.009, 0.022)
_BLUR_CELLS, _PIXEL_CELLS = 10, 20  # across the image: a blur keeps only what so coarse a grid can hold
_RANDOM_COVERS = 3


@dataclass(frozen=True)
class Heat:
    values: np.ndarray  # on a grid, from 0 to 1
    layer: str
    rows: np.ndarray  # where in the input the middle of each of the grid's rows lies, in pixels
    columns: np.ndarray


@dataclass(frozen=True)
class _Traced:
    """A layer's maps, and the score's gradient for them. Both are (batch, channels, height, width)."""

    layer: str
    maps: Tensor
    gradient: Tensor
    rows: np.ndarray
    columns: np.ndarray


def log_odds(index: int, exclusive: bool) -> Score:
    """The log-odds of the class at `index`: against the others if the classes are `exclusive`, else its own logit."""

    def score(logits: Tensor) -> Tensor:
        if not exclusive:
            return logits[:, index]
        if logits.shape[1] == 1:  # one logistic unit, which speaks for the second class
            return logits[:, 0] * (2 * index - 1)
        return logits[:, index] - logits[:, torch.arange(logits.shape[1]) != index].logsumexp(1)

    return score


def evidence(network: Network, image: Tensor, score: Score) -> np.ndarray:
    """How much each pixel of `image` (1, channels, height, width) raises the `score`, from 0 to 1.

    At each place of a layer, the gradient times the features' difference from that layer's mean says what the score
    would lose if the place were ordinary. This is summed over the later half of the layers, as a head may read any of
    them. In a `network` without maps, the image itself is the one layer.
    """
    height, width = image.shape[2:]
    shifts = [(round(down * height), round(across * width)) for _, down, across in _VIEWS]
    # As in integrated gradients: where a sharp feature has saturated the network, a fainter one still has a gradient.
    views = [_shifted(_blurred(image).lerp(image, view[0]), *shift) for view, shift in zip(_VIEWS, shifts, strict=True)]
    pixels, *layers = _trace(network, torch.cat(views), score)
    total = np.zeros((height, width))
    for layer in layers[len(layers) // 2 :] or [pixels]:
        gains = (layer.gradient * (layer.maps - layer.maps.mean((2, 3), keepdim=True))).sum(1, keepdim=True)
        gains = _blurred(gains, _PIXEL_CELLS) if layer is pixels else gains  # single pixels' gradients are noise
        for gain, (down, across) in zip(gains[:, 0].cpu().numpy(), shifts, strict=True):
            rows = interpolation(layer.rows - down, pixels.rows)
            columns = interpolation(layer.columns - across, pixels.columns)
            total += gain.size * rows @ gain @ columns.T  # the same gain counts for more in a smaller cell
    return _from_0_to_1(total)


def grad_cam(network: Network, image: Tensor, score: Score) -> Heat | None:
    """Grad-CAM of the `score` for an `image`, on the last of the `network`'s maps. None if it has none."""
    if not (layers := _trace(network, image, score)[1:]):
        return None
    last = layers[-1]
    values = (last.maps * last.gradient.mean((2, 3), keepdim=True)).sum(1)[0].cpu().numpy()
    return Heat(_from_0_to_1(values), last.layer, last.rows, last.columns)


def covered(image: Tensor, heat: np.ndarray) -> Tensor:
    """Copies of an `image`: the first with the hottest tenth of `heat` covered, the rest with that shape elsewhere."""
    marked = heat > np.quantile(heat, 1 - COVERED_SHARE)
    moves = np.random.default_rng(0).uniform(0.15, 0.85, (_RANDOM_COVERS, 2)) * heat.shape
    masks = np.stack([marked, *(np.roll(marked, move.astype(int), (0, 1)) for move in moves)])
    kept = torch.from_numpy(~masks[:, None]).to(image)
    # The cover takes the colours around it, since a flat one would add edges. Deep inside it takes the image's mean.
    cover = (_blurred(kept * image) + 0.01 * image.mean((2, 3), keepdim=True)) / (_blurred(kept) + 0.01)
    return cover.lerp(image, kept)


def _blurred(images: Tensor, cells: int = _BLUR_CELLS) -> Tensor:
    small = functional.interpolate(images, cells, mode="bilinear", antialias=True)
    return functional.interpolate(small, images.shape[2:], mode="bilinear")


def interpolation(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The matrix that takes values at the `known` positions to the `wanted` ones, linearly."""
    return np.stack([np.interp(wanted, known, row) for row in np.eye(len(known))], axis=1)


def textbook_order(network: Network) -> Iterator[tuple[LayerPlan, str, nn.Module]]:
    """The `network`'s modules after the normalisation in the config's order, whatever was swapped for speed."""
    for plan in network.layers:
        for name, module in network.named_children():
            if name == plan.name or name.startswith(f"{plan.name}_"):
                yield plan, name, module


@contextmanager
def keeping_stages(network: Network, outputs: dict[str, Tensor]) -> Iterator[None]:
    """Put into `outputs` what the stages of the `network`'s backbone give, where `as_maps` can lay that on a grid.

    The stages are the modules that timm names as feature maps: a transformer's blocks, or a CNN's last at each size.
    """
    net: Any = network.backbone.net if network.has_backbone else nn.Identity()
    grid, modules = getattr(getattr(net, "patch_embed", None), "grid_size", None), dict(net.named_modules())
    tokens = grid and getattr(net, "num_prefix_tokens", 0) + grid[0] * grid[1]

    def keep(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and (output.ndim == 4 or output.shape[1] == tokens):
            outputs[f"backbone.{name}"] = output

    with ExitStack() as hooks:
        for name in (stage["module"] for stage in getattr(net, "feature_info", ())):
            if name in modules:  # blocks that the head does not read have been dropped
                hooks.enter_context(modules[name].register_forward_hook(partial(keep, name)))
        yield


def _trace(network: Network, images: Tensor, score: Score) -> list[_Traced]:
    """The normalised images, and then each backbone stage and layer whose maps bear on the score."""
    outputs: dict[str, Tensor] = {}
    with keeping_stages(network, outputs), torch.enable_grad():
        values = pixels = network.normalize(images).requires_grad_()
        for plan, _, module in textbook_order(network):
            values = module(values)
            if isinstance(plan.layer, kinds.Convolution | kinds.Activation) or plan.paths:
                outputs[plan.name] = values
        gradients = torch.autograd.grad(score(values).sum(), [pixels, *outputs.values()], materialize_grads=True)
    # The deviation of equal values, as in a blank image, has no gradient.
    of_pixels, *of_layers = (gradient.nan_to_num() for gradient in gradients)
    traced = [_Traced("input", pixels.detach(), of_pixels, *map(_centres, images.shape[2:]))]
    for (name, maps), gradient in zip(outputs.items(), of_layers, strict=True):
        if name.startswith("backbone."):
            maps, gradient = network.backbone.as_maps(maps), network.backbone.as_maps(gradient)
        # A class token's head reads nothing from the last block's patches, so those have no gradient.
        if maps.ndim == 4 and maps.shape[2] * maps.shape[3] > 1 and gradient.any():
            centres = (_cell_centres(network, name, axis, maps.shape[2 + axis]) for axis in (0, 1))
            traced.append(_Traced(name, maps.detach(), gradient, *centres))
    return traced


def _cell_centres(network: Network, layer: str, axis: int, cells: int) -> np.ndarray:
    """Where in the input a layer's cells lie. A stack's follow from its windows; a backbone's are spread evenly."""
    if network.has_backbone:
        return _centres(cells) * network.layers[0].in_shape[1 + axis] / cells
    names = [plan.name for plan in network.layers]
    window = window_of(network.layers[: names.index(layer) + 1], axis)
    return window.centre + window.jump * np.arange(cells)


def _centres(cells: int) -> np.ndarray:
    return np.arange(cells) + 0.5


def _shifted(images: Tensor, down: int, across: int) -> Tensor:
    """Moved by so many pixels, with the edge repeated into the gap."""
    for axis, shift in ((2, down), (3, across)):
        sources = torch.arange(images.shape[axis], device=images.device) - shift
        images = images.index_select(axis, sources.clamp(0, images.shape[axis] - 1))
    return images


def _from_0_to_1(values: np.ndarray) -> np.ndarray:
    return values.clip(0) / max(values.max(), 1e-12)
