"""Reading and changing an ONNX graph in place."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, numpy_helper


def constants(model: ModelProto) -> dict[str, onnx.TensorProto]:
    """The stored tensors, by name."""
    return {tensor.name: tensor for tensor in model.graph.initializer}


def store(model: ModelProto, name: str, values: np.ndarray) -> str:
    """Store the `values` under this `name`, in place of any tensor that has it, and return the name."""
    (constants(model).get(name) or model.graph.initializer.add()).CopyFrom(numpy_helper.from_array(values, name))
    return name


def leading_to(model: ModelProto, output: str) -> list[NodeProto]:
    """The nodes that this `output` depends on, in the order in which they run."""
    needed, found = {output}, []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            found.append(node)
    return found[::-1]


def set_nodes(model: ModelProto, nodes: Iterable[NodeProto]) -> None:
    """Replace all the nodes, and drop the tensors that none of the new `nodes` reads."""
    graph = onnx.GraphProto(node=nodes)
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name in used)
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.MergeFrom(graph)


def with_metadata(content: bytes, metadata: dict[str, str]) -> bytes:
    """A file's `content` with this `metadata` in place of its own."""
    model = onnx.load_from_string(content)
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()
