"""The parts of a pooled backbone's features that are worth a head of their own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cnncli.layers.base import LayerPlan
from cnncli.layers.pretrained import POOLINGS, Pooling, Pretrained
from cnncli.nn.backbones import Backbone, Slot, usual_blocks
from cnncli.nn.network import Network


class _Recipe(NamedTuple):
    first: float  # the shallowest and the deepest block, as shares of the backbone's depth
    last: float
    pooling: tuple[Pooling, ...]


_TEXTURE: tuple[Pooling, ...] = ("token", "mean", "max", "min", "std")
_RECIPES = (
    _Recipe(1, 1, ("token",)),  # what the photo shows
    _Recipe(1, 1, _TEXTURE),
    _Recipe(0.5, 1, _TEXTURE),  # scans and satellite tiles
    _Recipe(0, 1, _TEXTURE),
    _Recipe(0, 1, ("token", "mean", "std")),
    _Recipe(0.5, 1, ("token", "mean", "max", "oddest")),  # small defects
    _Recipe(0.5, 1, ("token", "oddest")),
    _Recipe(0, 0.7, POOLINGS),  # the rest of the backbone need not run
    _Recipe(0, 0.5, _TEXTURE),
)


@dataclass(frozen=True)
class Candidate:
    slots: tuple[Slot, ...]
    is_shallow: bool  # whether it does without the backbone's last block

    @cached_property
    def columns(self) -> Tensor:
        return columns_of(self.slots)


def candidates_for(backbone: Backbone) -> list[Candidate]:
    """The usual candidates that this pooled `backbone` has the features for, the safest first.

    If they leave any of its blocks or poolings out, a user has chosen those: then all of them, and the deepest block.
    """
    slots, depth = backbone.slots, backbone.depth
    lacks_token = not backbone.has_tokens and backbone.tapped[-1] < depth  # so no recipe can miss it
    offered = set(product(backbone.tapped, [*(backbone.layer.pooling or ()), *["token"] * lacks_token]))
    parts = []
    for first, last, pooling in _RECIPES:
        blocks = [block for block in usual_blocks(depth) if first <= block / depth <= last]
        if offered.issuperset(product(blocks, pooling)):
            parts.append(tuple(slot for slot in slots if slot.block in blocks and slot.pooling in pooling))
    if _options(chain(*parts)) != _options(slots):
        parts = [tuple(slots), tuple(slot for slot in slots if slot.block == slots[0].block)]
    return [Candidate(part, part[0].block < depth) for part in dict.fromkeys(parts) if part]


def narrowed(layer: Pretrained, used: Iterable[Slot]) -> Pretrained:
    """The `layer` with each `auto` option set to what the `used` slots need."""
    blocks, pooling = _options(used)
    if pooling == ("token",) and isinstance(layer.blocks, tuple):  # a CNN's earlier blocks would be left with nothing
        pooling = ("token", "mean")
    return layer.settled_as(Pretrained(name=layer.name, blocks=blocks, pooling=pooling))


def narrow(network: Network, layers: Sequence[LayerPlan]) -> tuple[Network, np.ndarray]:
    """A `network` with a pooled backbone, cut down to these `layers`; and the columns of its features that stay."""
    with torch.random.fork_rng([]):
        kept = Network(layers)
    before = {slot[:2]: slot for slot in network.backbone.slots}
    columns = columns_of(before[slot[:2]] for slot in kept.backbone.slots)
    tensors = network.state_dict()
    if len(columns) < network.encoded_shape[0]:  # only under a linear head, whose other weights are zero
        tensors["output.weight"] = tensors["output.weight"][:, columns]
    kept.load_state_dict({name: tensors[name] for name in kept.state_dict()})
    return kept, columns.numpy()


def columns_of(slots: Iterable[Slot]) -> Tensor:
    """The feature columns of these `slots`, in their order."""
    return torch.cat([torch.arange(slot.columns.start, slot.columns.stop) for slot in slots])


def _options(slots: Iterable[Slot]) -> tuple[tuple[int, ...], tuple[Pooling, ...]]:
    slots = list(slots)
    poolings = {slot.pooling for slot in slots}
    return tuple(sorted({slot.block for slot in slots})), tuple(name for name in POOLINGS if name in poolings)
