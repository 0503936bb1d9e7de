"""Writes a captured module as float32 ONNX, in the plain operators that other solvers read."""

import math
from collections.abc import Mapping
from typing import assert_never

import numpy as np
import onnx
from onnx import helper

from propc.compiler import net
from propc.compiler.fused import DENSE_LIMIT
from propc.compiler.onnx_graph import Graph
from propc.compiler.onnx_head import IR_VERSION, OPSET, batch_of
from propc.speclang.numbers import Array

Shape = tuple[int, ...]  # Of one sample.


def export_net(network: net.Net, input_shape: Shape) -> onnx.ModelProto:
    """From a batch of `input_shape` to a batch of flat outputs."""
    writer = _Writer(network.weights, input_shape)
    for node in network.nodes[1:]:
        writer.values.append(writer.lower(node))
    output = writer.flat(len(network.nodes) - 1)
    if output == "input":
        output = writer.graph.add("Identity", output)
    source = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["batch", *input_shape])
    graph = helper.make_graph(
        writer.graph.nodes, "module", [source], [batch_of(output, network.nodes[-1].size)], writer.graph.constants
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


class _Writer:
    """A tensor keeps its shape until another is needed, since solvers bound convolutions best without reshapes."""

    def __init__(self, weights: Mapping[str, Array], input_shape: Shape) -> None:
        self.graph = Graph(DENSE_LIMIT)
        self.values: list[tuple[str, Shape]] = [("input", input_shape)]
        self._weights = {name: weight.astype(np.float32) for name, weight in weights.items()}

    def flat(self, source: int) -> str:
        return self._shaped(source, (math.prod(self.values[source][1]),))

    def _shaped(self, source: int, shape: Shape) -> str:
        name, own = self.values[source]
        if own == shape:
            return name
        if len(shape) == 1:
            return self.graph.add("Flatten", name, axis=1)
        return self.graph.add("Reshape", name, np.array([-1, *shape], np.int64))

    def lower(self, node: net.Node) -> tuple[str, Shape]:
        add, weights, flat = self.graph.add, self._weights, (node.size,)
        shape = max((self.values[source][1] for source in net.sources(node)), key=len, default=flat)
        match node:
            case net.Input():
                return self.values[0]
            case net.Constant():
                # Zero times the input gives the constant a batch axis.
                none, size = np.zeros(0, np.int64), (node.size, math.prod(self.values[0][1]))
                return self.graph.linear(self.flat(0), size, none, none, none, weights[node.weight].ravel()), flat
            case net.Dense():
                return self._dense(node)
            case net.Conv():
                bias = [weights[node.bias].ravel()] if node.bias else []
                kernel = weights[node.weight]
                layout = {"strides": node.stride, "pads": node.padding * 2, "dilations": node.dilation}
                source = self._shaped(node.source, node.input_shape)
                name = add("Conv", source, kernel, *bias, kernel_shape=kernel.shape[2:], group=node.groups, **layout)
                return name, node.output_shape
            case net.Index():
                parts = [self.flat(source) for source in node.sources]
                width = sum(math.prod(self.values[source][1]) for source in node.sources)
                return self.graph.pick(
                    add("Concat", *parts, axis=1) if parts[1:] else parts[0], width, node.picks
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
                source, width = self.flat(node.source), math.prod(shape)
                name, *others = (self.graph.pick(source, width, row) for row in np.arange(width).reshape(-1, node.size))
                for other in others:
                    name = add("Add", other, add("Relu", add("Sub", name, other)))
                return name, flat
            case net.Function():
                source = self.values[node.source][0]
                if node.name == "power":
                    return add("Pow", source, np.array(node.exponent, np.float32)), shape
                return add(node.name.capitalize(), source), shape
            case _:
                assert_never(node)

    def _dense(self, node: net.Dense) -> tuple[str, Shape]:
        add, weight = self.graph.add, self._weights[node.weight]
        matrix = weight if node.transposed else weight.T
        outputs, inputs = matrix.shape
        bias = self._weights[node.bias].ravel() if node.bias else np.zeros(outputs, np.float32)
        if (rows := node.size // outputs) == 1:
            return add("Gemm", self.flat(node.source), matrix, bias, transB=1), (outputs,)
        return add("Add", add("MatMul", self._shaped(node.source, (rows, inputs)), matrix.T), bias), (rows, outputs)
