"""Cutting a network where its frozen part ends, so that this part need run only once for each image.

timm's networks cannot be entered in the middle. So to run the part after a cut inside a backbone, one blank image
goes in, which costs little, and at the cut a hook swaps its activations for the batch's stored ones.
"""

from collections.abc import Set
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cnncli.layers.base import Shape
from cnncli.nn.network import Network


@dataclass(frozen=True)
class Cut:
    shape: Shape  # of what crosses it, for one image
    module: str | None = None  # the backbone's module that this enters, or None for the cut before the head

    def before(self, network: Network) -> nn.Module:
        """From images to what crosses the cut."""
        return _Before(network.encoder, self.module) if self.module else network.encoder

    def to_head(self, network: Network) -> nn.Module:
        """From there to the head's input."""
        return _After(network.encoder, self.module, network.layers[0].in_shape) if self.module else nn.Identity()

    def after(self, network: Network) -> nn.Module:
        """From there to the logits."""
        return nn.Sequential(self.to_head(network), network.head)


@torch.no_grad()
def find_cut(network: Network, trained: Set[Tensor], images: Tensor) -> Cut | None:
    """The cut before the backbone's first module whose weights are all `trained`.

    None if something else crosses there too, such as a skip connection. Running some `images` shows that.
    """
    for name, module in network.backbone.named_modules(prefix="backbone"):
        if (weights := list(module.parameters())) and all(weight in trained for weight in weights):
            try:
                activations = _Before(network.encoder, name)(images)
                cut = Cut(tuple(activations.shape[1:]), name)
                joined = cut.to_head(network)(activations)
                torch.testing.assert_close(joined, network.encoder(images), atol=1e-3, rtol=1e-3)
            except (RuntimeError, AssertionError, LookupError, AttributeError):
                return None
            return cut
    return None


class _Before(nn.Module):
    def __init__(self, encoder: nn.Module, module: str) -> None:
        super().__init__()
        self.encoder, self.module = encoder, module

    def forward(self, images: Tensor) -> Tensor:
        caught: list[Tensor] = []
        with self.encoder.get_submodule(self.module).register_forward_pre_hook(lambda _, args: caught.append(args[0])):
            self.encoder(images)  # an ONNX export drops whatever comes after the cut
        return caught[0]

    def extra_repr(self) -> str:
        return self.module  # cached features are keyed by the module's repr


class _After(nn.Module):
    def __init__(self, encoder: nn.Module, module: str, image_shape: Shape) -> None:
        super().__init__()
        self.encoder, self.module, self.image_shape = encoder, module, image_shape

    def forward(self, activations: Tensor) -> Tensor:
        if activations.ndim == 4:
            activations = activations.contiguous(memory_format=torch.channels_last)
        with self.encoder.get_submodule(self.module).register_forward_pre_hook(
            lambda _, args: (activations, *args[1:])
        ):
            return self.encoder(activations.new_zeros(1, *self.image_shape))
