"""Telling images that are unlike those which a model was trained on.

The training images' embeddings, scaled to unit length, lie near a subspace of few dimensions. An image's strangeness
is the share of its embedding that lies outside of it. The subspace is all that is stored, so its size does not grow
with the data, and it holds no single image.
"""

import torch
from torch import Tensor, nn

from cnncli.nn.network import Network

_MOST_WIDTH, _MOST_RANK = 1024, 64


class Familiarity(nn.Module):
    basis: Tensor  # (width, rank), with orthonormal columns
    cut: Tensor  # the strangeness above which an image is unfamiliar

    def __init__(self, basis: Tensor, cut: Tensor) -> None:
        super().__init__()
        self.register_buffer("basis", basis)
        self.register_buffer("cut", cut)

    def forward(self, directions: Tensor) -> Tensor:
        return strangeness(directions, self.basis) > self.cut


def directions(network: Network, encoded: Tensor) -> Tensor:
    """The unit vectors that familiarity is judged on, from what the network's encoder gives."""
    vectors = encoded.flatten(1) if encoded.ndim == 2 else encoded.mean((2, 3))
    if network.has_backbone:
        vectors = network.backbone.summary(vectors)
    if (run := -(-int(vectors.shape[1]) // _MOST_WIDTH)) > 1:  # flattened maps: neighbours are averaged
        vectors = nn.functional.avg_pool1d(vectors[:, None], run)[:, 0]
    return vectors / (vectors.square().sum(1, keepdim=True) + 1e-20).sqrt()


def strangeness(directions: Tensor, basis: Tensor) -> Tensor:
    return (directions - directions @ basis @ basis.T).square().sum(1)


def fit_basis(directions: Tensor) -> Tensor:
    """The main axes of these vectors. They are few beside the width and the images, or all would lie inside."""
    count, width = directions.shape
    rank = max(1, min(_MOST_RANK, width // 6, count // 4))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return torch.svd_lowrank(directions, q=min(2 * rank + 8, count, width), niter=4)[2][:, :rank].contiguous()
