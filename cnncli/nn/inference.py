"""Networks as graphs from uint8 pixels to named outputs, and the engine that runs them in torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.nn.device import as_images, full_precision, to_device
from cnncli.nn.familiarity import Familiarity, directions
from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network
from cnncli.runtime.card import Card
from cnncli.runtime.engine import EMBEDDINGS, PROBABILITIES, UNFAMILIAR, Outputs, cpu_batch_size
from cnncli.runtime.parallel import Item, Result
from cnncli.runtime.pixels import Preprocessing

FEATURES = "features"


class Graph(nn.Module):
    """What gets exported: from uint8 pixels (batch, height, width, channels) to a tensor for each output."""

    output_names: list[str]


class ClassifierGraph(Graph):
    def __init__(self, network: Network, card: Card, familiarity: Familiarity | None = None) -> None:
        super().__init__()
        self.network, self.familiarity = network, familiarity
        self.temperature, self.loss = card.temperature, loss_for(card.task)
        self.output_names = [PROBABILITIES, *([UNFAMILIAR] if familiarity else []), EMBEDDINGS]

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        embeddings = encoded = self.network.encoder(as_images(pixels))
        for module in self.network.head:
            embeddings = embeddings if module is self.network.output else module(embeddings)
        outputs = {PROBABILITIES: self.loss.probabilities(self.network.output(embeddings), self.temperature)}
        if self.familiarity:
            outputs[UNFAMILIAR] = self.familiarity(directions(self.network, encoded))
        return outputs | {EMBEDDINGS: embeddings}


class FeatureGraph(Graph):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.output_names = encoder, [FEATURES]

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {FEATURES: self.encoder(as_images(pixels))}


@torch.no_grad()
def calibrated_copy(network: Network, temperature: float) -> nn.Sequential:
    """The network as plain torch, with the division by the `temperature` worked into its output layer."""
    copy = deepcopy(network.sequential()).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    if not isinstance(network.output, nn.Linear):  # a user's module gives the logits
        copy.output = nn.Linear(*network.layers[-1].out_shape * 2, bias=False)
        nn.init.eye_(copy.output.weight)
    for weight in copy.output.parameters():
        weight /= temperature
    return copy.eval()


class TorchEngine:
    def __init__(self, graph: Graph, preprocessing: Preprocessing, device: torch.device) -> None:
        to_device(graph, device).eval()
        self.graph, self.device, self.output_names = graph, device, graph.output_names
        self.batch_size = cpu_batch_size(preprocessing.height, preprocessing.width) * (1 if device.type == "cpu" else 8)

    def __call__(self, pixels: np.ndarray, names: Sequence[str] = ()) -> Outputs:
        with full_precision():
            outputs = self.graph(torch.from_numpy(pixels.copy()).to(self.device))
        return {name: outputs[name].cpu().numpy() for name in names or self.output_names}

    def map(self, work: Callable[[Item], Result], batches: Iterable[Item], ahead: int = 0) -> Iterator[Result]:
        return map(work, batches)  # torch spreads each batch over the cores itself
