"""Writing ONNX, and checking it against the torch model."""

import io
import warnings
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cnncli.nn.inference import FromPixels, Runner
from cnncli.runtime.card import Card
from cnncli.runtime.engine import INPUT, open_session
from cnncli.runtime.errors import CnnError
from cnncli.runtime.parallel import map_ahead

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


def fastest_runner(network: nn.Module, pixels: np.ndarray) -> Runner:
    """A CPU network on ONNX Runtime, if that agrees with torch on these pixels, else on torch."""
    wrapped = FromPixels(network).eval()
    try:
        session = open_session(_trace(wrapped, pixels, "features"))
        found, expected = session.run(None, {INPUT: pixels})[0], wrapped.run(pixels)
    except Exception:  # torch is slower, but can run anything
        return partial(map, wrapped.run)
    if np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max():
        return partial(map_ahead, lambda batch: session.run(None, {INPUT: batch})[0])
    return partial(map, wrapped.run)


class _UnevenPoolingAsProducts(TorchFunctionMode):
    """ONNX has no adaptive pooling to a size that does not divide the input's, which VGG uses below 224 px."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is not nn.functional.adaptive_avg_pool2d or np.prod(arguments[1]) == 1:
            return function(*arguments, **(options or {}))
        maps, averages = arguments[0], []
        for given, wanted in zip(map(int, maps.shape[2:]), map(int, np.broadcast_to(arguments[1], 2)), strict=True):
            edges, places = np.arange(wanted + 1)[:, None] * given / wanted, np.arange(given)
            covered = (places >= np.floor(edges[:-1])) & (places < np.ceil(edges[1:]))
            averages.append(torch.tensor(covered / covered.sum(axis=1, keepdims=True), dtype=maps.dtype))
        return averages[0] @ maps @ averages[1].T


def _trace(network: nn.Module, pixels: np.ndarray, output: str) -> bytes:
    file = io.BytesIO()
    torch._C._jit_onnx_log = lambda *_: None  # type: ignore[attr-defined]  # on failure it dumps the graph to stdout
    # The tracing exporter takes a tenth of the time of the one built on torch.export.
    with warnings.catch_warnings(action="ignore"), _UnevenPoolingAsProducts():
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
