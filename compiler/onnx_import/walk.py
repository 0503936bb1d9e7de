"""Walks an ONNX graph, and folds each node or hands it to its rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from propc.compiler import net
from propc.compiler.enclosure import NoEnclosure
from propc.compiler.onnx_import import counting, elementwise, matrices, moves, reductions, windows
from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.constants import NotFolded, folded
from propc.compiler.onnx_import.tidying import finished
from propc.compiler.onnx_import.values import (
    Computed,
    Known,
    Shape,
    Unsupported,
    Value,
    is_computed_integer,
    keyword_parameters,
    numbered,
)
from propc.compiler.onnx_io import Session, opset_of
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, FloatType

RULES = counting.RULES | elementwise.RULES | matrices.RULES | reductions.RULES | windows.RULES
_STANDARD_DOMAINS = ("", "ai.onnx")
_NOT_CONSTANT = ("Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan", "SequenceMap")


def import_net(model: onnx.ModelProto, inputs: dict[str, Shape], dtype: FloatType, origin: str) -> net.Net:
    """`inputs` gives the shape of each model input. ONNX Runtime must already have run the model."""
    walk = _Walk(model, inputs, dtype, origin)
    with np.errstate(all="ignore"):
        for node in _needed_nodes(model.graph):
            try:
                walk.visit(node)
            except (NoEnclosure, Unsupported) as detail:
                reason = f"there is no bound rule for the {node.op_type} node `{node.name or node.output[0]}`"
                raise net.NoRule(origin, f"{reason}: {detail}" if detail.args else reason) from None
    try:
        outputs = [walk.value(output.name) for output in model.graph.output]
        if any(isinstance(o, Computed) and o.whole and o.whole.high == math.inf for o in outputs):
            raise Unsupported("it is a cast to an integer type, which may overflow")
        joined = walk.build.pick(outputs, np.arange(sum(output.size for output in outputs)))
    except Unsupported as detail:
        raise net.NoRule(origin, f"there is no bound rule for the output: {detail}") from None
    result = finished(walk.build, joined.node)
    if not all(node.size for node in result.nodes):
        raise net.NoRule(origin, "there is no bound rule for an empty tensor")
    if not all(np.isfinite(result.magnitude(name)).all() for name in result.weights):
        raise net.NoRule(origin, "there is no bound rule for a weight that is not finite")
    return result


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    wanted, nodes = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}


class _Walk:
    def __init__(self, model: onnx.ModelProto, inputs: dict[str, Shape], dtype: FloatType, origin: str) -> None:
        self._model, self._origin = model, origin
        self.build = Builder(opset_of(model, 1), dtype)
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._values: dict[str, Value] = {}
        size, start = sum(map(math.prod, inputs.values())), 0
        joined = self.build.add(net.Input(size), (size,))
        for name, shape in inputs.items():
            self._values[name] = self.build.pick([joined], numbered(shape, start))
            start += math.prod(shape)

    def value(self, name: str) -> Value:
        if name in self._values:
            return self._values[name]
        if name not in self._stored:
            raise Unsupported(f"it reads `{name}`, which is neither a dense initializer nor an earlier node's result")
        array = numpy_helper.to_array(self._stored[name])
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise PropcError(f"{self._origin}: the weight `{name}` is not finite")
        return Known(array, name)

    def visit(self, node: onnx.NodeProto) -> None:
        if node.domain not in _STANDARD_DOMAINS:
            raise Unsupported(f"its domain is `{node.domain}`")
        results = self._lower(node, [self.value(name) if name else None for name in node.input], _attributes(node))
        self._values.update(zip(node.output, results, strict=False))

    def _lower(self, node: onnx.NodeProto, operands: list[Value | None], attributes: dict[str, Any]) -> Sequence[Value]:
        operator, given = node.op_type, [operand for operand in operands if operand]
        if operator == "Identity":
            return given
        if operator == "Constant" and "value" in attributes:
            return [Known(numpy_helper.to_array(attributes["value"]), node.output[0])]
        if operator == "Shape":
            return [Known(np.array(given[0].shape[attributes.get("start") : attributes.get("end")], np.int64))]
        if operator == "Size":
            return [Known(np.array(given[0].size, np.int64))]
        is_constant = all(isinstance(operand, Known) for operand in given)
        run = partial(self._run, node)
        if operator in moves.MOVED and not (is_constant and moves.blending_attribute(operator, attributes)):
            if not is_constant or any(map(_is_inexact, given)):
                return moves.move(self.build, operator, operands, attributes, run)
            results = run([operand.array if isinstance(operand, Known) else None for operand in operands], attributes)
            return list(map(Known, results, node.output, strict=False))
        if is_constant and operator != "Dropout":  # Its rule passes a constant on, unless it is in training mode.
            if operator.startswith(_NOT_CONSTANT):
                raise Unsupported("its value may not be constant")
            constants = [operand if isinstance(operand, Known) else None for operand in operands]
            try:
                named = zip(folded(self.build, operator, constants, attributes, run), node.output, strict=True)
            except NotFolded as reason:
                operands = [self._unfolded(operator, constants[0], reason), *operands[1:]]
            else:
                return [value if value.error else replace(value, name=name) for value, name in named]
        if operator not in RULES:
            raise Unsupported
        for name in sorted(attributes.keys() - keyword_parameters(RULES[operator])):
            raise Unsupported(f"it has the attribute `{name}`")
        if operator == "BatchNormalization" and any(node.output[1:]):
            raise Unsupported("it is in training mode")
        if not all(operand.size for operand in (given[:1] if operator.startswith("Reduce") else given)):
            raise Unsupported("it computes with an empty tensor")
        if operator not in counting.TAKE_INTEGERS and any(map(is_computed_integer, given)):
            raise Unsupported("it computes with integers that depend on the input")
        result = RULES[operator](self.build, *operands, **attributes)
        is_count = operator == "ReduceSum" and is_computed_integer(given[0])
        return [counting.counted(self.build, result, given[0]) if is_count else result]

    def _unfolded(self, operator: str, first: Known | None, reason: NotFolded) -> Computed:
        """The first operand as a node, so that the checker bounds the operator's error as it does any other's."""
        if operator not in RULES or first is None or first.in_runtime.dtype not in (np.float32, np.float64):
            raise reason
        if first.in_runtime.dtype == np.float32:
            self.build.dtype = np.float32
        return self.build.computed(first)

    def _run(
        self, node: onnx.NodeProto, operands: Sequence[Array | None], attributes: Mapping[str, Any]
    ) -> list[Array]:
        """`node` alone in ONNX Runtime, with only those of its attributes that `attributes` names."""
        names = ["" if operand is None else f"in{place}" for place, operand in enumerate(operands)]
        feeds = {name: operand for name, operand in zip(names, operands, strict=True) if operand is not None}
        alone = helper.make_node(node.op_type, names, [f"out{place}" for place in range(len(node.output))])
        alone.attribute.extend(attribute for attribute in node.attribute if attribute.name in attributes)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        graph = helper.make_graph([alone], "node", inputs, list(map(helper.make_empty_tensor_value_info, alone.output)))
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        try:
            results = Session(model, self._origin).run(feeds)
        except PropcError as error:
            raise Unsupported("ONNX Runtime does not run it alone") from error
        if not all(isinstance(result, np.ndarray) for result in results):
            raise Unsupported("its results are not all tensors")
        return results


def _is_inexact(value: Value) -> bool:
    return isinstance(value, Known) and value.error is not None
