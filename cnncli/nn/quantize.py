"""From a 32-bit ONNX model to an 8-bit one that answers alike.

Only the layers up to the embedding are quantised. The output layer stays in floats, and is fitted again to the
embeddings as the quantised layers give them. The cut for unfamiliar images stays as it is: rounding makes the most
usual images look stranger, but hardly moves those near the cut, so raising it would let strangers pass.
"""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper
from onnx.helper import make_node
from onnxruntime import quantization

from cnncli.nn.onnx_edits import constants, leading_to, set_nodes, store
from cnncli.runtime.engine import EMBEDDINGS, INPUT, PROBABILITIES, OnnxEngine
from cnncli.support.progress import tracked

_IMAGES_FOR_RANGES = 128
_PENALTIES = np.geomspace(1e4, 1e-3, 15)  # beside the embeddings' mean squared distance from their centre


@dataclass(frozen=True)
class Attempt:
    pixels: np.ndarray  # training images
    embeddings: np.ndarray  # theirs, in 32 bits
    share: float  # of the layers, counted from the last, that compute in 8 bits; the others only store weights so


def attempts(content: bytes, pixels: np.ndarray) -> Iterator[Attempt]:
    """Ways to quantise this model with the `pixels` of some training images, from the fastest to the most faithful."""
    model = onnx.load_from_string(content)
    embeddings = _embeddings(content, pixels)
    # A CNN's first layers lose the most: their channels differ most in range, and must share one.
    for share in (1.0, 0.0) if _has_spiky_activations(model) else (1.0, 0.75, 0.0):
        yield Attempt(pixels, embeddings, share)


def quantize(content: bytes, attempt: Attempt) -> bytes:
    """The 8-bit model for a 32-bit one's `content`, made as one of its `attempts` says."""
    model = onnx.load_from_string(content)
    metadata, layers = {entry.key: entry.value for entry in model.metadata_props}, _weighted_layers(model)
    first = round(len(layers) * (1 - attempt.share))
    if layers[first:] and _has_spiky_activations(model):
        _multiply_in_int8(model, {layer.name for layer in layers[first:] if layer.op_type == "MatMul"})
    elif layers[first:]:
        model = _with_fixed_ranges(model, layers[first], layers[-1], attempt.pixels[:_IMAGES_FOR_RANGES])
    _store_in_int8(model, _weighted_layers(model))
    _refit_output(model, attempt.embeddings, _embeddings(model.SerializeToString(), attempt.pixels))
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _has_spiky_activations(model: ModelProto) -> bool:
    """Transformers and ConvNeXt have a few values far above the rest, which no fixed range suits."""
    return any(node.op_type == "LayerNormalization" for node in model.graph.node) and any(
        layer.op_type == "MatMul" for layer in _weighted_layers(model)
    )


def _weighted_layers(model: ModelProto) -> list[NodeProto]:
    """The layers before the embedding whose weights are floats. A backbone's pooling needs its precision."""
    floats = {name for name, tensor in constants(model).items() if tensor.data_type == TensorProto.FLOAT}
    return [
        node
        for node in leading_to(model, EMBEDDINGS)
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in floats and "oddest" not in node.name
    ]


def _with_fixed_ranges(model: ModelProto, first: NodeProto, last: NodeProto, pixels: np.ndarray) -> ModelProto:
    """The layers from `first` to `last` in 8 bits, with each activation's range set by these `pixels`."""
    nodes, feeds = leading_to(model, EMBEDDINGS), ({INPUT: image[None]} for image in pixels)
    names = [node.name for node in nodes]
    chosen = names[names.index(first.name) : names.index(last.name) + 1]
    chosen += [node.name for node in nodes if node.op_type in ("Relu", "Clip") and node.input[0] == last.output[0]]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)  # it advises on the root logger
        try:
            quantization.quantize_static(
                source,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                nodes_to_quantize=chosen,
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # weights of 7 bits: processors without VNNI overflow on 8
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)


def _multiply_in_int8(model: ModelProto, names: set[str]) -> None:
    """These matrix products in 8 bits, with a range for each token, taken as the model runs.

    ONNX Runtime's own dynamic quantiser takes one range for a whole batch, so that an answer depends on its neighbours.
    """
    last_axis, tiny = store(model, "int8.axis", np.array([-1])), store(model, "int8.tiny", np.array(1e-12, np.float32))
    step, zero = (
        store(model, "int8.step", np.array(1 / 127, np.float32)),
        store(model, "int8.zero", np.array(128, np.uint8)),
    )

    def in_int8(node: NodeProto) -> list[NodeProto]:
        # Weights of 7 bits: processors without VNNI overflow on 8.
        weights, scales = _rounded(numpy_helper.to_array(constants(model)[node.input[1]]), axis=1, limit=63)
        values, own = node.input[0], node.name
        return [
            make_node("Abs", [values], [f"{own}.sizes"]),
            make_node("ReduceMax", [f"{own}.sizes", last_axis], [f"{own}.largest"]),
            make_node("Add", [f"{own}.largest", tiny], [f"{own}.range"]),
            make_node("Div", [values, f"{own}.range"], [f"{own}.unit"]),
            make_node("QuantizeLinear", [f"{own}.unit", step, zero], [f"{own}.bytes"]),
            make_node(
                "MatMulInteger", [f"{own}.bytes", store(model, f"{own}.weights", weights), zero], [f"{own}.sums"]
            ),
            make_node("Cast", [f"{own}.sums"], [f"{own}.floats"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{own}.floats", store(model, f"{own}.scales", scales[0] / 127)], [f"{own}.scaled"]),
            make_node("Mul", [f"{own}.scaled", f"{own}.range"], node.output),
        ]

    set_nodes(model, [new for node in model.graph.node for new in (in_int8(node) if node.name in names else [node])])


def _store_in_int8(model: ModelProto, layers: list[NodeProto]) -> None:
    """The weights of these `layers` as bytes, which ONNX Runtime turns back into floats when it loads the file."""
    restoring = []
    for name, layer in {layer.input[1]: layer for layer in layers}.items():
        axis = -1 if layer.op_type == "MatMul" else 0
        weights, scales = _rounded(numpy_helper.to_array(constants(model)[name]), axis, limit=127)
        model.graph.initializer.remove(constants(model)[name])
        restoring += [
            make_node("Cast", [store(model, f"{name}.bytes", weights)], [f"{name}.floats"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{name}.floats", store(model, f"{name}.scales", scales)], [name]),
        ]
    set_nodes(model, [*restoring, *model.graph.node])


def _rounded(weights: np.ndarray, axis: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers up to the `limit`, and the scale of each output channel, which lie along the `axis`."""
    others = tuple(np.delete(np.arange(weights.ndim), axis))
    scales = np.abs(weights).max(axis=others, keepdims=True).clip(min=1e-12) / np.float32(limit)
    return np.rint(weights / scales).astype(np.int8), scales


def _embeddings(content: bytes, pixels: np.ndarray) -> np.ndarray:
    engine = OnnxEngine(content)
    batches = np.split(pixels, range(engine.batch_size, len(pixels), engine.batch_size))
    parts = engine.map(engine, tracked(batches, "Calibrating", len(pixels)))
    return np.concatenate([part[EMBEDDINGS] for part in parts])


def _refit_output(model: ModelProto, before: np.ndarray, after: np.ndarray) -> None:
    """Correct the output layer, so that it gives the logits of the embeddings `before` from those `after`."""
    stored, earlier = constants(model), {node.name for node in leading_to(model, EMBEDDINGS)}
    layer = next((n for n in leading_to(model, PROBABILITIES) if n.op_type == "Gemm" and n.name not in earlier), None)
    if layer is None or len(after) < 3:  # a user's module may give the logits itself
        return
    weight, bias = (numpy_helper.to_array(stored[name]) for name in layer.input[1:])
    errors, centre = (before - after) @ weight.T, after.mean(axis=0)
    correction = _ridge(after - centre, errors - errors.mean(axis=0))
    store(model, layer.input[1], (weight + correction).astype(np.float32))
    store(model, layer.input[2], (bias + errors.mean(axis=0) - correction @ centre).astype(np.float32))


def _ridge(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Weights (targets, inputs) for centred data, under the penalty that best predicts each image left out."""
    variances, axes = np.linalg.eigh((inputs @ inputs.T).astype(np.float64))
    variances, projected = variances.clip(min=0), axes.T @ targets

    def left_out_error(penalty: float) -> float:
        kept = variances / (variances + penalty)
        leverage = np.square(axes) @ kept + 1 / len(inputs)
        return float(np.square((targets - (axes * kept) @ projected) / (1 - leverage)[:, None]).sum())

    penalty = min(_PENALTIES * max(variances.mean(), 1e-12), key=left_out_error)
    return (axes @ (projected / (variances + penalty)[:, None])).T @ inputs
