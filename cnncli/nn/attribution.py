"""Looking inside a network: the maps after each layer, and which places speak for a class.

docs/explaining.md has the method and its measurements.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cnncli.layers import kinds
from cnncli.layers.base import LayerPlan, window_of
from cnncli.nn.backbones import Backbone
from cnncli.nn.network import Network

COVERED_SHARE = 0.1

Score = Callable[[Tensor], Tensor]  # from logits to one number for each image

# The views that `evidence` averages: how sharp each is (1 is the image itself), and its shift down and across as a
# share of the side. The shifts place a feature more finely than one cell of a layer's grid can.
_VIEWS = (0.25, -0.022, -0.009), (0.5, 0.009, -0.022), (0.75, 0.022, 0.009), (1.0, -0.009, 0.022)
_BLURRED_SIDE = 10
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


def evidence(network: Network, image: Tensor, score: Score) -> np.ndarray | None:
    """How much each pixel of `image` (1, channels, height, width) raises the `score`, from 0 to 1.

    At each place of a layer, the gradient times the features' difference from that layer's mean says what the score
    would lose if the place were ordinary. This is summed over the later half of the layers, as a head may read any of
    them. None if the `network` has no maps.
    """
    height, width = image.shape[2:]
    shifts = [(round(down * height), round(across * width)) for _, down, across in _VIEWS]
    # As in integrated gradients: where a sharp feature has saturated the network, a fainter one still has a gradient.
    views = [_shifted(_blurred(image).lerp(image, view[0]), *shift) for view, shift in zip(_VIEWS, shifts, strict=True)]
    if not (layers := _trace(network, torch.cat(views), score)):
        return None
    total = np.zeros((height, width))
    for layer in layers[len(layers) // 2 :]:
        gains = (layer.gradient * (layer.maps - layer.maps.mean((2, 3), keepdim=True))).sum(1).cpu().numpy()
        for gain, (down, across) in zip(gains, shifts, strict=True):
            rows, columns = (
                interpolation(layer.rows - down, _centres(height)),
                interpolation(layer.columns - across, _centres(width)),
            )
            total += gain.size * rows @ gain @ columns.T  # the same gain counts for more in a smaller cell
    return _from_0_to_1(total)


def grad_cam(network: Network, image: Tensor, score: Score) -> Heat | None:
    """Grad-CAM of the `score` for an `image`, on the last of the `network`'s maps. None if it has none."""
    if not (layers := _trace(network, image, score)):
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


def _blurred(images: Tensor) -> Tensor:
    small = functional.interpolate(images, _BLURRED_SIDE, mode="bilinear", antialias=True)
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


def _trace(network: Network, images: Tensor, score: Score) -> list[_Traced]:
    """The backbone's stages and the stack's layers whose maps bear on the score, from the input on."""
    outputs: dict[str, Tensor] = {}
    stages = _stages(network.backbone) if network.has_backbone else {}
    with ExitStack() as hooks, torch.enable_grad():
        for name, stage in stages.items():
            hooks.enter_context(stage.register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out})))
        values = network.normalize(images.clone().requires_grad_())
        for plan, _, module in textbook_order(network):
            values = module(values)
            if isinstance(plan.layer, kinds.Convolution | kinds.Activation) or plan.paths:
                outputs[plan.name] = values
        outputs = {name: output for name, output in outputs.items() if isinstance(output, Tensor)}
        gradients = (
            torch.autograd.grad(score(values).sum(), [*outputs.values()], materialize_grads=True) if outputs else ()
        )
    traced = []
    for (name, maps), gradient in zip(outputs.items(), gradients, strict=True):
        if name in stages:
            maps, gradient = (_as_maps(network.backbone, part) for part in (maps, gradient))
        # A class token's head reads nothing from the last block's patches, so those have no gradient.
        if maps.ndim == 4 and maps.shape[2] * maps.shape[3] > 1 and gradient.any():
            centres = (_cell_centres(network, name, axis, maps.shape[2 + axis]) for axis in (0, 1))
            traced.append(_Traced(name, maps.detach(), gradient, *centres))
    return traced


def _stages(backbone: Backbone) -> dict[str, nn.Module]:
    """The modules that timm names as feature maps: a transformer's blocks, or a CNN's last at each size."""
    modules = dict(backbone.net.named_modules())
    names = [stage["module"] for stage in getattr(backbone.net, "feature_info", ())]
    return {f"backbone.{name}": modules[name] for name in names if name in modules}


def _as_maps(backbone: Backbone, output: Tensor) -> Tensor:
    """A stage's output as maps, or as it is if its tokens lie on no grid that we know."""
    grid = getattr(getattr(backbone.net, "patch_embed", None), "grid_size", None) or ()
    is_on_grid = output.shape[1] - getattr(backbone.net, "num_prefix_tokens", 0) == np.prod(grid)
    return backbone.as_maps(output) if output.ndim == 4 or is_on_grid else output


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
    height, width = images.shape[2:]
    rows, columns = (
        (torch.arange(height) - down).clamp(0, height - 1),
        (torch.arange(width) - across).clamp(0, width - 1),
    )
    return images[:, :, rows][..., columns]


def _from_0_to_1(values: np.ndarray) -> np.ndarray:
    return values.clip(0) / max(values.max(), 1e-12)
