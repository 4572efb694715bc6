"""From a 32-bit ONNX model to an 8-bit one."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from cnncli.runtime.engine import INPUT


def quantize(content: bytes, batches: Iterable[np.ndarray]) -> bytes:
    """`batches` of pixels, all of one size, set the range of each activation."""
    original, feeds = onnx.load_from_string(content), ({INPUT: pixels} for pixels in batches)
    kinds = {node.op_type for node in original.graph.node}
    if "LayerNormalization" in kinds:
        # Such networks have activations too spiky for fixed ranges, so theirs are taken as they run.
        return _through_files(original, quantization.quantize_dynamic, op_types_to_quantize=["MatMul"])
    convolutions = [number for number, node in enumerate(original.graph.node) if node.op_type == "Conv"] or [0]
    # The input's scaling and the last steps to the probabilities cost nothing, and need their precision.
    last = max(number for number, node in enumerate(original.graph.node) if node.op_type == "Gemm")
    outer = [node.name for number, node in enumerate(original.graph.node) if not convolutions[0] <= number < last]
    return _through_files(
        original,
        quantization.quantize_static,
        calibration_data_reader=SimpleNamespace(get_next=lambda: next(feeds, None)),
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=outer,
    )


def _through_files(original: onnx.ModelProto, quantizer: Callable[..., None], **options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(original, source)
        logging.disable(logging.WARNING)  # it advises on the root logger
        try:
            # Weights of 7 bits: processors without VNNI overflow on 8, and the file may run anywhere.
            quantizer(source, target, per_channel=True, reduce_range=True, **options)
        finally:
            logging.disable(logging.NOTSET)
        quantized = onnx.load(target)
    onnx.helper.set_model_props(quantized, {entry.key: entry.value for entry in original.metadata_props})
    return quantized.SerializeToString()
