"""Writing ONNX, and checking it against the torch model."""

import io
import warnings
from collections.abc import Callable

import numpy as np
import onnx
import torch
from torch import nn

from cnncli.model.inference import FromPixels
from cnncli.runtime.card import Card
from cnncli.runtime.engine import INPUT, open_session
from cnncli.runtime.errors import CnnError

TOLERANCE = 1e-3

_LOG_TOLERANCE = 0.02  # near certainty, probabilities agree even where logits are far apart


class ExportFailed(CnnError):
    pass


def export(model: nn.Module, card: Card, pixels: np.ndarray, metadata: dict[str, str]) -> tuple[bytes, float]:
    """An ONNX file's content, and its largest difference from the model in any probability on these images."""
    network = FromPixels(model, card).eval()
    if len(pixels) == 1:
        pixels = pixels.repeat(2, axis=0)  # tracing takes one image, and another count proves the batch dynamic
    try:
        graph = onnx.load_from_string(_trace(network, pixels, "probabilities"))
        onnx.helper.set_model_props(graph, card.to_metadata() | metadata)
        content = graph.SerializeToString()
        found = open_session(content).run(None, {INPUT: pixels})[0]
    except Exception as error:  # the exporter and ONNX Runtime raise many kinds
        raise ExportFailed(f"The model cannot be exported to ONNX: {str(error).strip()[:300]}") from error
    expected = network.run(pixels)
    difference = float(np.abs(found - expected).max())
    if not (difference <= TOLERANCE and np.abs(np.log((found + 1e-5) / (expected + 1e-5))).max() <= _LOG_TOLERANCE):
        raise ExportFailed(f"The ONNX model differs from the torch model, by up to {difference:.2g}.")
    return content, difference


def fastest_runner(network: nn.Module, pixels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A CPU network as a function of pixels: on ONNX Runtime if that agrees with torch on these, else on torch."""
    wrapped = FromPixels(network).eval()
    try:
        session = open_session(_trace(wrapped, pixels, "features"))
        found, expected = session.run(None, {INPUT: pixels})[0], wrapped.run(pixels)
    except Exception:  # torch is slower, but can run anything
        return wrapped.run
    if np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max():
        return lambda batch: session.run(None, {INPUT: batch})[0]
    return wrapped.run


def _trace(network: nn.Module, pixels: np.ndarray, output: str) -> bytes:
    file = io.BytesIO()
    # The tracing exporter takes a tenth of the time of the one built on torch.export.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (torch.from_numpy(pixels[:1].copy()),),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=20,
            input_names=[INPUT],
            output_names=[output],
            dynamic_axes={INPUT: {0: "batch"}, output: {0: "batch"}},
        )
    return file.getvalue()
