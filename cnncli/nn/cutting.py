"""Cutting a network where its frozen part ends, so that this part need run only once for each image.

timm's networks cannot be entered in the middle. So the part before the cut runs on one blank image, which costs
little, and a hook puts the batch's stored activations in place of its result.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cnncli.layers.base import Shape


class Before(nn.Module):
    """From images to what enters the module named `cut`."""

    def __init__(self, model: nn.Sequential, cut: str) -> None:
        super().__init__()
        self.trunk, self.cut = model[:2], cut

    def forward(self, images: Tensor) -> Tensor:
        caught: list[Tensor] = []
        with self.trunk.get_submodule(self.cut).register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0])):
            self.trunk(images)  # an export drops whatever comes after the cut
        return caught[0]

    def extra_repr(self) -> str:
        return self.cut


class After(nn.Module):
    """From what `Before` gives to the model's output."""

    def __init__(self, model: nn.Sequential, cut: str, image_shape: Shape) -> None:
        super().__init__()
        self.model, self.cut, self.image_shape = model, cut, image_shape

    def forward(self, activations: Tensor) -> Tensor:
        if activations.ndim == 4:
            activations = activations.contiguous(memory_format=torch.channels_last)
        module = self.model.get_submodule(self.cut)
        with module.register_forward_pre_hook(lambda _, inputs: (activations, *inputs[1:])):
            return self.model(activations.new_zeros(1, *self.image_shape))


@torch.no_grad()
def find_cut(model: nn.Sequential, shares: Mapping[Tensor, float], images: Tensor) -> tuple[str, Shape] | None:
    """The backbone's first module that trains, and the shape of its input: if nothing else crosses the cut there."""
    for name, module in model[1].named_modules(prefix="backbone"):
        if (weights := list(module.parameters())) and all(shares[weight] for weight in weights):
            try:
                activations = Before(model, name)(images)
                whole, joined = model[:2](images), After(model[:2], name, images.shape[1:])(activations)
                torch.testing.assert_close(joined, whole, atol=1e-3, rtol=1e-3)
            except (RuntimeError, AssertionError, LookupError, AttributeError):
                return None
            return name, tuple(activations.shape[1:])
    return None
