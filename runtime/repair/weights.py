"""Which of a model's stored tensors can be trained, and how they go back into its graph."""

from collections import Counter
from collections.abc import Mapping

import onnx
from onnx import numpy_helper

from propc.compiler import net
from propc.speclang.numbers import Array

_STORED = "file:"


def _tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {
        node.output[0]: attribute.t
        for node in graph.node
        for attribute in node.attribute
        if node.op_type == "Constant" and attribute.name == "value"
    }
    return {tensor.name: tensor for tensor in graph.initializer} | constants


def trainable(proto: onnx.ModelProto, model: net.Net) -> list[str]:
    """The weights and biases of layers, where the net uses a tensor just as it is stored and nothing else reads it."""
    readers, tensors = Counter(name for node in proto.graph.node for name in node.input), _tensors(proto.graph)
    names = []
    for node in model.nodes:
        if isinstance(node, net.Dense | net.Conv):
            names += net.weight_names(node)
        elif isinstance(node, net.Sum) and any(isinstance(model.nodes[s], net.Dense | net.Conv) for s in node.sources):
            terms = (model.nodes[source] for source in node.sources)
            names += [term.weight for term in terms if isinstance(term, net.Constant)]
    stored = ((name, name.removeprefix(_STORED)) for name in dict.fromkeys(names) if name.startswith(_STORED))
    return [name for name, own in stored if own in tensors and readers[own] == 1]


def with_weights(proto: onnx.ModelProto, weights: Mapping[str, Array]) -> onnx.ModelProto:
    """A copy in which only the values of those tensors differ."""
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    tensors = _tensors(result.graph)
    for name, weight in weights.items():
        tensor = tensors[name.removeprefix(_STORED)]
        values = weight.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        for field in ("float_data", "double_data"):
            tensor.ClearField(field)
        tensor.raw_data = numpy_helper.from_array(values).raw_data
    return result
