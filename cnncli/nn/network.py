"""A config's layers as a module with named parts."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from cnncli.layers import kinds, stack
from cnncli.layers.base import Layer, Shape
from cnncli.layers.build import named_modules
from cnncli.layers.modules import Normalize
from cnncli.layers.stack import LayerPlan
from cnncli.nn import backbones
from cnncli.nn.backbones import Backbone
from cnncli.runtime.task import Task


def plan_layers(layers: Sequence[Layer], in_shape: Shape, task: Task) -> list[LayerPlan]:
    """Every layer's shapes and cost, a backbone's included. No weights are allocated."""
    return stack.plan(layers, in_shape, task, backbones.measure)


class Network(nn.Module):
    """From images (batch, channels, height, width) in 0..1 to logits.

        images -> normalize -> [backbone] -> hidden layers -> output

    Its children are named after the layers (`conv1`, `conv1_activation`), and stored tensors go by those names.
    """

    normalize: Normalize
    output: nn.Linear

    def __init__(self, layers: Sequence[LayerPlan], pretrained: bool = False) -> None:
        """With `pretrained`, a backbone gets its published weights. All other weights are random."""
        super().__init__()
        self.layers, first = list(layers), layers[0]
        self.has_backbone = isinstance(first.layer, kinds.Pretrained)
        self.normalize = Normalize(3 if self.has_backbone else first.in_shape[0])  # grey broadcasts to three channels
        if isinstance(first.layer, kinds.Pretrained):
            weights = backbones.settings_of(first.layer)
            self.normalize.mean[:, 0, 0], self.normalize.std[:, 0, 0] = map(torch.tensor, (weights.mean, weights.std))
            self.backbone: Backbone = backbones.build(first, pretrained)
        for name, module in named_modules(layers[self.has_backbone :]):
            self.add_module(name, module)
        # A backbone's head starts after the pooling or flattening that follows it. A stack's is its output layer.
        is_pooled = self.has_backbone and isinstance(layers[1].layer, kinds.GlobalPool | kinds.Flatten)
        last_encoded = layers[is_pooled] if self.has_backbone else None
        self.encoded_shape = last_encoded.out_shape if last_encoded else layers[-1].in_shape
        names = list(self._modules)
        self._head_names = names[names.index(last_encoded.name) + 1 :] if last_encoded else ["output"]

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.embed(images))

    def embed(self, images: Tensor) -> Tensor:
        """The vector for each image that enters the output layer."""
        for module in self.children():
            images = images if module is self.output else module(images)
        return images

    @property
    def encoder(self) -> nn.Sequential:
        """From images to the features that `head` takes. Like the other parts, it shares this network's weights."""
        return self._part(name for name in self._modules if name not in self._head_names)

    @property
    def head(self) -> nn.Sequential:
        """The part that is fitted first, on a frozen encoder's features."""
        return self._part(self._head_names)

    @property
    def embedder(self) -> nn.Sequential:
        """`embed` as a module: all but the output layer."""
        return self._part(name for name in self._modules if name != "output")

    @property
    def device(self) -> torch.device:
        return self.normalize.mean.device

    def sequential(self) -> nn.Sequential:
        """The whole network as a plain `nn.Sequential`."""
        return self._part(self._modules)

    def _part(self, names: Iterable[str]) -> nn.Sequential:
        return nn.Sequential(OrderedDict((name, self.get_submodule(name)) for name in names))
