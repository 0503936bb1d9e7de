"""A user's ONNX network: run as it is in ONNX Runtime, and imported as a `Net`."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx

from propc.compiler.net import Net, Node
from propc.compiler.onnx_import import import_net
from propc.compiler.onnx_io import Session
from propc.speclang.errors import PropcError, did_you_mean
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Array, Floats, FloatType

_FLOAT_TYPES: dict[int, FloatType] = {onnx.TensorProto.FLOAT: np.float32, onnx.TensorProto.DOUBLE: np.float64}


class Model:
    """`hidden` names inner tensors, which then follow the model's own outputs."""

    def __init__(self, proto: onnx.ModelProto, origin: str, hidden: Sequence[str] = ()) -> None:
        self.origin, self.proto = origin, _exposing(proto, origin, hidden)
        weights = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in weights]
        types = {value.type.tensor_type.elem_type for value in inputs}
        if len(types) != 1 or not types <= _FLOAT_TYPES.keys():
            raise PropcError(f"{origin}: the inputs must be all float32 or all float64")
        self.dtype = _FLOAT_TYPES[types.pop()]
        # A symbolic size, such as the batch's, counts as 1.
        self.input_shapes = {
            value.name: tuple(max(1, axis.dim_value) for axis in value.type.tensor_type.shape.dim) for value in inputs
        }
        self.input_sizes = [math.prod(shape) for shape in self.input_shapes.values()]
        if sum(self.input_sizes) > MAX_TENSOR_SIZE:
            raise PropcError(f"{origin} has more than the limit of {MAX_TENSOR_SIZE:,} inputs")
        self._session = Session(self.proto, origin)
        self.output_shapes = [output.shape for output in self._outputs(np.zeros(sum(self.input_sizes)))]
        self.output_sizes = [math.prod(shape) for shape in self.output_shapes]

    @cached_property
    def net(self) -> Net:
        """Raises `NoRule` for a model that has none."""
        return import_net(self.proto, self.input_shapes, self.dtype, self.origin)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.net.nodes

    def run(self, point: Array) -> Floats:
        """The flat outputs for one flat input, cast to the model's input type."""
        return np.concatenate([output.ravel() for output in self._outputs(point)], dtype=np.float64)

    def _outputs(self, point: Array) -> list[Array]:
        feeds, start = {}, 0
        for name, shape in self.input_shapes.items():
            feeds[name] = point[start : (start := start + math.prod(shape))].astype(self.dtype).reshape(shape)
        outputs = self._session.run(feeds)
        if not all(isinstance(output, np.ndarray) and output.dtype.kind in "fiub" for output in outputs):
            raise PropcError(f"{self.origin}: the outputs must be numeric tensors")
        return outputs


def _exposing(proto: onnx.ModelProto, origin: str, hidden: Sequence[str]) -> onnx.ModelProto:
    if not hidden:
        return proto
    tensors = [name for node in proto.graph.node for name in node.output]
    exposed = copy.deepcopy(proto)
    for number, name in enumerate(hidden):
        if name not in tensors:
            raise PropcError(f"{origin} computes no tensor `{name}`", hint=did_you_mean(name, tensors))
        exposed.graph.node.append(onnx.helper.make_node("Identity", [name], [f"propc/hidden_{number}"]))
        exposed.graph.output.append(onnx.helper.make_empty_tensor_value_info(f"propc/hidden_{number}"))
    return exposed
