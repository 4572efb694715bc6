"""Training through a backbone's BatchNorm layers at no cost.

With fixed statistics BatchNorm only scales and shifts, so it can act on the filters before it in place of the far
larger maps. Gradients reach its weights as before.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_USUAL_BATCH = 16


class FusedBatchNorms(TorchFunctionMode):
    """Within this context, each convolution does the work of the norm that follows it."""

    def __init__(self, backbone: nn.Module, image: Tensor) -> None:
        """One image's way through the backbone shows the pairs, and that nothing else reads what lies between."""
        super().__init__()
        with torch.no_grad():
            self._norm_after, plain = _pairs(backbone.eval(), image)
            self._means = {norm.running_mean for norm in self._norm_after.values()}
            with self:
                fused = backbone(image)
        if not (fused - plain).abs().max() <= 1e-3 * plain.abs().max():
            self._norm_after, self._means = {}, set()

    def __torch_function__(self, function: Callable, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.conv2d and (norm := self._norm_after.get(arguments[1])):
            maps, filters, _, *geometry = arguments
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            arguments = maps, filters * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale, *geometry
        elif function is nn.functional.batch_norm and arguments[1] in self._means:
            return arguments[0]
        return function(*arguments, **(options or {}))


def _pairs(backbone: nn.Module, image: Tensor) -> tuple[dict[Tensor, Any], Tensor]:
    """The norm that takes each convolution's maps, where those outweigh its filters; and the backbone's output.

    A convolution is known by its weight.
    """
    made_by: dict[Tensor, Tensor] = {}
    pairs: dict[Tensor, Any] = {}

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            if module.bias is None and _USUAL_BATCH * output.numel() > module.weight.numel():
                made_by[output] = module.weight
        elif module.affine and module.running_mean is not None and inputs[0] in made_by:
            pairs[made_by[inputs[0]]] = module

    hooks = [m.register_forward_hook(note) for m in backbone.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    output = backbone(image)
    for hook in hooks:
        hook.remove()
    return pairs, output
