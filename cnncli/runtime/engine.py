"""Engines run a network on preprocessed pixels. This one runs an ONNX graph; nn/inference.py has torch's."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from .card import Card
from .errors import UserError
from .parallel import CORES, THREADS, Item, Result, map_ahead
from .seal import ONNX_KEY, ONNX_KIND, is_sealed

INPUT = "images"
PROBABILITIES, UNFAMILIAR, EMBEDDINGS = "probabilities", "unfamiliar", "embeddings"

Outputs = dict[str, np.ndarray]  # by name, each with a row for each image


class Engine(Protocol):
    output_names: list[str]

    @property
    def batch_size(self) -> int: ...

    def __call__(self, pixels: np.ndarray, names: Sequence[str] = ()) -> Outputs:
        """These outputs, or else all, for uint8 pixels shaped (batch, height, width, channels)."""

    def map(
        self, work: Callable[[Item], Result], batches: Iterable[Item], ahead: int = 2 * THREADS
    ) -> Iterator[Result]:
        """Do `work` that calls this engine on many `batches`, in order, and at most `ahead` beyond the reader."""


def cpu_batch_size(height: int, width: int) -> int:
    """Few enough images for their feature maps to stay in the processor's cache."""
    return min(128, max(1, 200_000 // (height * width)))


class OnnxEngine:
    def __init__(self, model: str | os.PathLike[str] | bytes, optimize: bool = True) -> None:
        """`model` is a file or its content. To `optimize` the graph takes longer than it saves on a few images."""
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
        self.name = "The graph" if isinstance(model, bytes) else os.fspath(model)
        try:
            source = model if isinstance(model, bytes) else self.name
            self.session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise UserError(f"{self.name} is damaged, or is not an ONNX model: {error}") from error
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        if ONNX_KEY in self.metadata and not is_sealed(
            source if isinstance(source, bytes) else Path(source).read_bytes(), ONNX_KIND, ".onnx"
        ):
            raise UserError(
                f"{self.name} is damaged, or was changed by another program: it does not match its checksum."
            )
        self.output_names = [output.name for output in self.session.get_outputs()]

    @cached_property
    def card(self) -> Card:
        return Card.from_metadata(self.metadata, self.name)

    @cached_property
    def batch_size(self) -> int:
        _, height, width, _ = self.session.get_inputs()[0].shape
        return cpu_batch_size(height, width)

    def __call__(self, pixels: np.ndarray, names: Sequence[str] = ()) -> Outputs:
        names = list(names) or self.output_names
        return dict(zip(names, self.session.run(names, {INPUT: pixels}), strict=True))

    def map(
        self, work: Callable[[Item], Result], batches: Iterable[Item], ahead: int = 2 * THREADS
    ) -> Iterator[Result]:
        # Each core takes a batch of its own. Cores that share a batch wait for each other after every layer.
        return map_ahead(work, batches, ahead=min(ahead, 2 * THREADS))
