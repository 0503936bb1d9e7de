"""A user's ONNX network: run as it is in ONNX Runtime, and imported as a `Net`."""

import copy
import math
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import onnx

from propc.compiler.binding import Port, Shape
from propc.compiler.net import Net, Node
from propc.compiler.onnx_import import import_net
from propc.compiler.onnx_inputs import default_shapes, symbolic_sizes
from propc.compiler.onnx_io import Session
from propc.speclang.errors import PropcError, did_you_mean
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Array, Floats, FloatType
from propc.speclang.spec import initialized_input

_FLOAT_TYPES: dict[int, FloatType] = {onnx.TensorProto.FLOAT: np.float32, onnx.TensorProto.DOUBLE: np.float64}


class Model:
    """`hidden` names inner tensors, which then follow the model's own outputs.

    `input_shapes` has the inputs that are fed, in the graph's order. They may include some that have an initializer.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        origin: str,
        hidden: Sequence[str] = (),
        input_shapes: dict[str, Shape] | None = None,
    ) -> None:
        self.origin = origin
        self.input_shapes = default_shapes(proto.graph) if input_shapes is None else input_shapes
        self.proto = _exposing(_without_defaults(proto, self.input_shapes), origin, hidden)
        self._symbolic_sizes = symbolic_sizes(proto.graph, self.input_shapes, origin)
        types = {value.type.tensor_type.elem_type for value in proto.graph.input if value.name in self.input_shapes}
        if not types:
            raise PropcError(f"{origin} has no input that may vary")
        if len(types) != 1 or not types <= _FLOAT_TYPES.keys():
            raise PropcError(f"{origin}: the inputs must be all float32 or all float64")
        self.dtype = _FLOAT_TYPES[types.pop()]
        self.input_ports = [Port(name, shape) for name, shape in self.input_shapes.items()]
        self.input_sizes = [port.size for port in self.input_ports]
        if sum(self.input_sizes) > MAX_TENSOR_SIZE:
            raise PropcError(f"{origin} has more than the limit of {MAX_TENSOR_SIZE:,} inputs")
        self._session = Session(self.proto, origin)
        outputs = self._outputs(np.zeros(sum(self.input_sizes)))
        self.output_types = [output.dtype.name for output in outputs]
        self.output_shapes = [output.shape for output in outputs]
        output_names = [value.name for value in self.proto.graph.output]
        self.output_ports = list(map(Port, output_names, self.output_shapes, strict=True))
        self.output_sizes = [port.size for port in self.output_ports]

    @property
    def scope(self) -> str:
        """A sentence on what a verdict on this model leaves out, or else nothing."""
        sizes = ", ".join(f"{axis} = {size}" for axis, size in self._symbolic_sizes.items())
        return sizes and f"The symbolic axes of {self.origin} are taken as {sizes}, and no other size is covered."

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


def _without_defaults(proto: onnx.ModelProto, fed: Collection[str]) -> onnx.ModelProto:
    overridden = [place for place, tensor in enumerate(proto.graph.initializer) if tensor.name in fed]
    if not overridden:
        return proto
    changed = copy.deepcopy(proto)
    for place in reversed(overridden):
        del changed.graph.initializer[place]
    return changed


def _exposing(proto: onnx.ModelProto, origin: str, hidden: Sequence[str]) -> onnx.ModelProto:
    if not hidden:
        return proto
    tensors = [name for node in proto.graph.node for name in node.output]
    exposed = copy.deepcopy(proto)
    for number, name in enumerate(hidden):
        if (place := initialized_input(name)) is not None:
            name = proto.graph.input[place].name
        elif name not in tensors:
            raise PropcError(f"{origin} computes no tensor `{name}`", hint=did_you_mean(name, tensors))
        exposed.graph.node.append(onnx.helper.make_node("Identity", [name], [f"propc/hidden_{number}"]))
        exposed.graph.output.append(onnx.helper.make_empty_tensor_value_info(f"propc/hidden_{number}"))
    return exposed
