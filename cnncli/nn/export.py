"""Writing ONNX, and checking it against the torch model."""

import io
import warnings
from contextlib import suppress
from unittest import mock

import numpy as np
import onnx
import torch

from cnncli.nn.familiarity import Familiarity
from cnncli.nn.inference import ClassifierGraph, Graph, TorchEngine
from cnncli.nn.network import Network
from cnncli.nn.pooling import UnevenPoolingAsProducts
from cnncli.runtime.card import Card
from cnncli.runtime.engine import INPUT, PROBABILITIES, Engine, OnnxEngine
from cnncli.runtime.errors import ExportFailed

TOLERANCE = 1e-3

_LOG_TOLERANCE = 0.02  # near certainty, probabilities agree even where logits are far apart


def export(
    network: Network, card: Card, pixels: np.ndarray, metadata: dict[str, str], familiarity: Familiarity | None = None
) -> tuple[bytes, float]:
    """An ONNX file's content, and its largest difference from torch in any probability on these `pixels`."""
    in_torch = TorchEngine(ClassifierGraph(network, card, familiarity), card.preprocessing, torch.device("cpu"))
    if len(pixels) == 1:
        pixels = pixels.repeat(2, axis=0)  # tracing takes one image, so it takes two to prove the batch size free
    try:
        model = onnx.load_from_string(_trace(in_torch.graph, pixels))
        onnx.helper.set_model_props(model, card.to_metadata() | metadata)
        content = model.SerializeToString()
        found = OnnxEngine(content)(pixels)[PROBABILITIES]
    except Exception as error:  # the exporter and ONNX Runtime raise many kinds
        raise ExportFailed(f"The model cannot be exported to ONNX: {str(error).strip()[:300]}") from error
    expected = in_torch(pixels)[PROBABILITIES]
    difference = float(np.abs(found - expected).max())
    if not (difference <= TOLERANCE and np.abs(np.log((found + 1e-5) / (expected + 1e-5))).max() <= _LOG_TOLERANCE):
        raise ExportFailed(f"The ONNX model differs from the torch model, by up to {difference:.2g}.")
    return content, difference


def fastest_engine(in_torch: TorchEngine, pixels: np.ndarray) -> Engine:
    """The same graph on ONNX Runtime, if it exports and agrees on these `pixels`. Else it stays in torch."""
    with suppress(Exception):
        engine, expected = OnnxEngine(_trace(in_torch.graph, pixels)), in_torch(pixels)
        gaps = ((np.abs(found - expected[name]).max(), np.abs(found).max()) for name, found in engine(pixels).items())
        if all(gap <= 1e-4 * scale for gap, scale in gaps):
            return engine
    return in_torch


def _trace(graph: Graph, pixels: np.ndarray) -> bytes:
    file, names = io.BytesIO(), graph.output_names
    quiet = mock.patch.object(torch._C, "_jit_onnx_log", create=True)  # on failure it would dump the graph to stdout
    # The tracing exporter takes a tenth of the time of the one built on torch.export.
    with warnings.catch_warnings(action="ignore"), quiet, UnevenPoolingAsProducts():
        torch.onnx.export(
            graph,
            (torch.from_numpy(pixels[:1].copy()),),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=20,
            input_names=[INPUT],
            output_names=names,
            dynamic_axes={name: {0: "batch"} for name in (INPUT, *names)},
        )
    return file.getvalue()
