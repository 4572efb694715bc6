"""Predicting through torch."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.nn.device import as_images, full_precision
from cnncli.nn.objective import Objective
from cnncli.runtime.card import Card
from cnncli.runtime.engine import cpu_batch_size
from cnncli.runtime.parallel import Item, Result
from cnncli.runtime.pixels import Preprocessing

Runner = Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]]  # from batches of pixels to a network's outputs


class FromPixels(nn.Module):
    """A network that takes uint8 pixels as the loader gives them. With a card, it gives calibrated probabilities."""

    def __init__(self, network: nn.Module, card: Card | None = None) -> None:
        super().__init__()
        self.network, self.card = network, card

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.network(as_images(pixels))
        if self.card is None:
            return outputs
        objective = Objective(len(self.card.classes), self.card.multi_label)
        return objective.probabilities(outputs, self.card.temperature)

    def run(self, pixels: np.ndarray) -> np.ndarray:
        device = next(self.network.buffers()).device
        with full_precision():
            return self(torch.from_numpy(pixels.copy()).to(device)).cpu().numpy()


class TorchEngine:
    def __init__(self, model: nn.Module, card: Card, device: torch.device) -> None:
        self.model, self.card = to_device(model, device).eval(), card
        self.batch_size = batch_size(card.preprocessing, device)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return FromPixels(self.model, self.card).run(pixels)

    def map(self, work: Callable[[Item], Result], batches: Iterable[Item]) -> Iterator[Result]:
        return map(work, batches)


def batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    return cpu_batch_size(preprocessing) * (1 if device.type == "cpu" else 8)


def to_device(model: nn.Module, device: torch.device) -> nn.Module:
    """Channels-last, which is faster on CPUs and CUDA. MPS has had faults in its backward pass."""
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    return model.to(device).to(memory_format=layout)  # type: ignore[call-overload]
