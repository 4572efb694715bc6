"""Running an ONNX file."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from .card import Card
from .errors import UserError
from .parallel import CORES, Item, Result, map_ahead
from .pixels import Preprocessing

INPUT = "images"


class Engine(Protocol):
    """Turns uint8 pixels (batch, height, width, channels) into probabilities (batch, classes)."""

    card: Card
    batch_size: int

    def __call__(self, pixels: np.ndarray) -> np.ndarray: ...

    def map(self, work: Callable[[Item], Result], batches: Iterable[Item]) -> Iterator[Result]:
        """Do work that calls this engine on many batches, in order, and on as many at once as is fastest."""


def open_session(model: str | bytes, optimize: bool = True) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if os.cpu_count() != CORES:  # left alone, it would take every core, also those that we may not use
        options.intra_op_num_threads = CORES
    # Idle threads must leave their cores to other batches and to the image decoders.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def cpu_batch_size(preprocessing: Preprocessing) -> int:
    """Few enough images for their feature maps to stay in the processor's cache."""
    return min(128, max(1, 200_000 // (preprocessing.height * preprocessing.width)))


class OnnxEngine:
    def __init__(self, file: str | os.PathLike[str], optimize: bool = True) -> None:
        """Optimising the graph takes longer than it saves on a handful of images."""
        try:
            self.session = open_session(os.fspath(file), optimize)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise UserError(f"{file} is damaged, or is not an ONNX model: {error}") from error
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        self.card = Card.from_metadata(self.metadata, file)
        self.batch_size = cpu_batch_size(self.card.preprocessing)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.session.run(None, {INPUT: pixels})[0]

    def map(self, work: Callable[[Item], Result], batches: Iterable[Item]) -> Iterator[Result]:
        # A batch for each core: cores that share one wait for each other after every layer.
        return map_ahead(work, batches)
