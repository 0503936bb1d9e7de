"""Writes a `Net` as ONNX: to be shipped, or in the plain operators that other solvers read."""

import math
from collections.abc import Sequence
from typing import NamedTuple, assert_never

import numpy as np
import onnx
from onnx import helper

from propc.compiler import net
from propc.compiler.binding import Port
from propc.compiler.fused import DENSE_LIMIT
from propc.compiler.onnx_graph import Graph
from propc.compiler.onnx_head import IR_VERSION, OPSET
from propc.speclang.numbers import Array, FloatType, Ints

Shape = tuple[int, ...]  # Of one sample.
_Value = tuple[str, Shape]  # A tensor of the graph. Its first axis is the batch's, and is not in the shape.


class Interface(NamedTuple):
    """The net's flat inputs are the `inputs` joined, and its flat outputs are the `outputs` and then the `inner` ones.

    With `has_batch`, each shape begins with a 1 that stands for any number of samples.
    """

    inputs: Sequence[Port]
    dtype: FloatType
    outputs: Sequence[Port]
    output_types: Sequence[str]
    has_batch: bool
    inner: Sequence[Port] = ()


def export_net(network: net.Net, interface: Interface, *, for_solvers: bool) -> onnx.ModelProto:
    """A graph rounds no more than a proof on the net allows for, unless it is `for_solvers`.

    That one is in float32, picks elements with matrices and takes maxima with ReLUs.
    """
    writer = _Writer(network, interface, for_solvers)
    for node in network.nodes[1:]:
        writer.values.append(writer.lower(node))
    writer.write_outputs()

    def declared(port: Port, dtype: FloatType | str) -> onnx.ValueInfoProto:
        axes: Sequence[int | str] = ("batch", *port.shape[1:]) if interface.has_batch else port.shape
        return helper.make_tensor_value_info(port.name, _onnx_type(dtype), axes)

    inputs = [declared(port, interface.dtype) for port in interface.inputs]
    outputs = list(map(declared, interface.outputs, interface.output_types, strict=True))
    graph = helper.make_graph(writer.graph.nodes, "module", inputs, outputs, writer.graph.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="propc")


def _onnx_type(dtype: FloatType | str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _integers(*values: int) -> Ints:
    return np.array(values, np.int64)


class _Writer:
    """A tensor keeps its shape until another is needed, since solvers bound convolutions best without reshapes."""

    def __init__(self, network: net.Net, interface: Interface, for_solvers: bool) -> None:
        self.graph = Graph(DENSE_LIMIT, "" if for_solvers else "propc/")
        self._interface = interface
        self._for_solvers = for_solvers
        self._weights = {name: weight.astype(interface.dtype) for name, weight in network.weights.items()}
        self.values: list[_Value] = [self._joined_inputs()]

    def _joined_inputs(self) -> _Value:
        ports = self._interface.inputs
        if len(ports) == 1 and self._interface.has_batch and ports[0].shape[1:]:
            return ports[0].name, ports[0].shape[1:]
        parts = [self.graph.add("Reshape", port.name, _integers(-1, port.size)) for port in ports]
        return self._joined(parts), (sum(port.size for port in ports),)

    def write_outputs(self) -> None:
        interface, start = self._interface, 0
        flat, width = self._flat(len(self.values) - 1), math.prod(self.values[-1][1])
        types = [*interface.output_types, *[np.dtype(interface.dtype).name] * len(interface.inner)]
        for port, dtype in zip((*interface.outputs, *interface.inner), types, strict=True):
            name = self._pick(flat, width, np.arange(start, start + port.size))
            if port.shape != (1, port.size):
                shape = (-1, *port.shape[1:]) if interface.has_batch else port.shape
                name = self.graph.add("Reshape", name, _integers(*shape))
            if np.dtype(dtype) != interface.dtype:
                name = self.graph.add("Cast", name, to=_onnx_type(dtype))
            if not self.graph.nodes or self.graph.nodes[-1].output[0] != name:
                self.graph.add("Identity", name)
            self.graph.nodes[-1].output[0] = port.name
            start += port.size

    def _flat(self, source: int) -> str:
        return self._shaped(source, (math.prod(self.values[source][1]),))

    def _shaped(self, source: int, shape: Shape) -> str:
        name, own = self.values[source]
        if own == shape:
            return name
        if len(shape) == 1:
            return self.graph.add("Flatten", name, axis=1)
        return self.graph.add("Reshape", name, _integers(-1, *shape))

    def _joined(self, parts: Sequence[str]) -> str:
        return self.graph.add("Concat", *parts, axis=1) if parts[1:] else parts[0]

    def _pick(self, source: str, width: int, picks: Ints) -> str:
        if self._for_solvers or np.array_equal(picks, np.arange(width)):
            return self.graph.pick(source, width, picks)
        return self.graph.add("Gather", source, picks.astype(np.int64), axis=1)

    def lower(self, node: net.Node) -> _Value:
        add, weights, flat = self.graph.add, self._weights, (node.size,)
        shape = max((self.values[source][1] for source in net.sources(node)), key=len, default=flat)
        match node:
            case net.Input():
                return self.values[0]
            case net.Constant():
                return self._constant(weights[node.weight].ravel()), flat
            case net.Dense():
                return self._dense(node)
            case net.Conv():
                return self._convolution(node) if self._interface.dtype == np.float32 else self._im2col(node)
            case net.Index():
                width = sum(math.prod(self.values[source][1]) for source in node.sources)
                return self._pick(
                    self._joined([self._flat(source) for source in node.sources]), width, node.picks
                ), flat
            case net.Sum() | net.Product():
                name, *others = (self._shaped(source, shape) for source in node.sources)
                for other in others:
                    name = add("Add" if isinstance(node, net.Sum) else "Mul", name, other)
                return name, shape
            case net.Scale():
                factors = np.broadcast_to(weights[node.weight].ravel(), flat).reshape(1, *shape)
                return add("Mul", self.values[node.source][0], factors), shape
            case net.Relu():
                return add("Relu", self.values[node.source][0]), shape
            case net.Max():
                return self._maximum(node, math.prod(shape)), flat
            case net.Function():
                source = self.values[node.source][0]
                if node.name == "power":
                    return add("Pow", source, np.array(node.exponent, self._interface.dtype)), shape
                return add(node.name.capitalize(), source), shape
            case _:
                assert_never(node)

    def _constant(self, values: Array) -> str:
        """With the input's batch axis."""
        add = self.graph.add
        if self._for_solvers:  # Zero times the input.
            none, size = np.zeros(0, np.int64), (len(values), math.prod(self.values[0][1]))
            return self.graph.linear(self._flat(0), size, none, none, none, values)
        batch = add("Gather", add("Shape", self.values[0][0]), _integers(0))
        return add("Expand", values[None], add("Concat", batch, _integers(1), axis=0))

    def _maximum(self, node: net.Max, width: int) -> str:
        add = self.graph.add
        if not self._for_solvers:
            return add("ReduceMax", self._shaped(node.source, (width // node.size, node.size)), axes=[1], keepdims=0)
        source = self._flat(node.source)
        name, *others = (self._pick(source, width, row) for row in np.arange(width).reshape(-1, node.size))
        for other in others:
            name = add("Add", other, add("Relu", add("Sub", name, other)))
        return name

    def _dense(self, node: net.Dense) -> _Value:
        add, weight = self.graph.add, self._weights[node.weight]
        matrix = weight if node.transposed else weight.T
        outputs, inputs = matrix.shape
        bias = self._weights[node.bias].ravel() if node.bias else np.zeros(outputs, weight.dtype)
        if (rows := node.size // outputs) == 1:
            return add("Gemm", self._flat(node.source), matrix, bias, transB=1), (outputs,)
        return add("Add", add("MatMul", self._shaped(node.source, (rows, inputs)), matrix.T), bias), (rows, outputs)

    def _convolution(self, node: net.Conv) -> _Value:
        bias = [self._weights[node.bias].ravel()] if node.bias else []
        kernel = self._weights[node.weight]
        layout = {"strides": node.stride, "pads": node.padding * 2, "dilations": node.dilation}
        source = self._shaped(node.source, node.input_shape)
        name = self.graph.add("Conv", source, kernel, *bias, kernel_shape=kernel.shape[2:], group=node.groups, **layout)
        return name, node.output_shape

    def _im2col(self, node: net.Conv) -> _Value:
        """A convolution as a product with its patches, since ONNX Runtime has no Conv in float64."""
        add, kernel = self.graph.add, self._weights[node.weight]
        size = math.prod(node.input_shape)
        source = self._joined([self._flat(node.source), self._constant(np.zeros(1, kernel.dtype))])
        padding = [(0, 0), *((pad, pad) for pad in node.padding)]
        places = np.pad(np.arange(size).reshape(node.input_shape), padding, constant_values=size)
        extent = [(taps - 1) * spread + 1 for taps, spread in zip(kernel.shape[2:], node.dilation, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(places, extent, (1, 2))
        (down, across), (rows, columns) = node.stride, node.dilation
        windows = windows[:, ::down, ::across, ::rows, ::columns]  # Channels, height, width and the kernel's two axes.
        patches = windows.transpose(0, 3, 4, 1, 2).reshape(node.groups, kernel[0].size, -1)
        matrices = kernel.reshape(node.groups, -1, kernel[0].size)
        groups = zip(matrices, patches, strict=True)
        name = self._joined([add("MatMul", matrix, add("Gather", source, own, axis=1)) for matrix, own in groups])
        if node.bias:
            name = add("Add", name, self._weights[node.bias].reshape(-1, 1))
        return name, (len(kernel), patches.shape[2])
