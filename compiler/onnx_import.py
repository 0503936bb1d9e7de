"""Lowers the operators of a dense ReLU network from ONNX to `Net`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from propc.compiler import net
from propc.compiler.onnx_io import Session
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Computed:
    """A tensor that depends on the model's input."""

    node: int
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class _Known:
    array: Array
    name: str | None = None  # The file's name for it, as long as it is unchanged.

    @property
    def shape(self) -> Shape:
        return self.array.shape


_Value = _Computed | _Known

# These only move the elements of their first operand (of all, for Concat). Running one on element numbers
# shows where each goes, with every attribute and opset treated as ONNX Runtime treats it.
_MOVES = frozenset(
    ["Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"]
) | {"Transpose", "Unsqueeze"}
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan", "SequenceMap")


class _Unsupported(Exception):
    pass


def import_net(model: onnx.ModelProto, inputs: dict[str, Shape], origin: str) -> net.Net:
    """`inputs` gives the shape of each model input. ONNX Runtime must already have run the model."""
    importer = _Importer(model, origin)
    values: dict[str, _Value] = {
        tensor.name: _Known(numpy_helper.to_array(tensor), tensor.name) for tensor in model.graph.initializer
    }
    joined = importer.add(net.Input(sum(map(math.prod, inputs.values()))), ())
    start = 0
    for name, shape in inputs.items():
        picks = np.arange(start, start := start + math.prod(shape))
        values[name] = importer.pick([joined], picks.reshape(shape))
    for node in model.graph.node:
        try:
            if any(name and name not in values for name in node.input):
                raise _Unsupported("it reads a tensor that no earlier node or dense initializer defines")
            results = importer.lower(node, [values[name] if name else None for name in node.input])
        except _Unsupported as reason:
            raise PropcError(
                f"{origin}: cannot bound the {node.op_type} node `{node.name or node.output[0]}`: {reason}",
                hint="propc takes dense ReLU networks; docs/formats.md lists the operators",
            ) from None
        values.update(zip(node.output, results, strict=False))
    if any(output.name not in values for output in model.graph.output):
        raise PropcError(f"{origin}: an output is not computed by the network's layers")
    outputs = [importer.computed(values[output.name]) for output in model.graph.output]
    size = sum(output.size for output in outputs)
    if [output.node for output in outputs] != [len(importer.nodes) - 1]:
        importer.add(net.Index(size, tuple(output.node for output in outputs), np.arange(size)), (size,))
    return net.Net(tuple(importer.nodes), importer.weights)


class _Importer:
    def __init__(self, model: onnx.ModelProto, origin: str) -> None:
        self.model, self.origin = model, origin
        self.nodes: list[net.Node] = []
        self.weights: dict[str, Array] = {}
        self._rules: dict[str, Callable[..., _Value]] = {
            "Add": self._add,
            "Sub": lambda a, b: self._add(a, self._times(b, -1.0)),
            "Neg": lambda a: self._times(a, -1.0),
            "Sum": self._add,
            "Mul": self._multiply,
            "Div": self._divide,
            "MatMul": self._matmul,
            "Gemm": self._gemm,
            "Relu": lambda a: self.add(net.Relu(a.size, a.node), a.shape),
            "BatchNormalization": self._batch_norm,
            "Dropout": self._dropout,
            "Cast": self._cast,
        }

    def lower(self, node: onnx.NodeProto, operands: list[_Value | None]) -> Sequence[_Value]:
        if node.domain not in ("", "ai.onnx"):
            raise _Unsupported(f"its domain is `{node.domain}`")
        known = {n: o.array for n, o in zip(node.input, operands, strict=True) if isinstance(o, _Known)}
        if not any(isinstance(operand, _Computed) for operand in operands):
            if node.op_type.startswith(_RANDOM):
                raise _Unsupported("its value may not be constant")
            return [_Known(array, name) for array, name in zip(self._run(node, known), node.output, strict=False)]
        if node.op_type == "Shape":
            return [_Known(self._run(node, {node.input[0]: np.zeros(operands[0].shape, np.float32)})[0])]  # type: ignore[union-attr]
        if node.op_type in _MOVES:
            return self._move(node, operands)
        if node.op_type not in self._rules:
            raise _Unsupported("there is no rule for this operator")
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if attributes and node.op_type in ("Add", "Sub", "Mul", "Div", "Neg", "Sum", "Relu"):
            raise _Unsupported(f"it has the attribute `{next(iter(attributes))}`")
        if node.op_type == "BatchNormalization" and any(node.output[1:]):
            raise _Unsupported("it is in training mode")
        return [self._rules[node.op_type](*operands, **attributes)]

    def _run(self, node: onnx.NodeProto, feeds: dict[str, Array]) -> list[Array]:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", inputs, outputs)
        model = helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=self.model.ir_version)
        results = Session(model, self.origin).run(feeds)
        if len(results) < len(node.output) or not all(isinstance(result, np.ndarray) for result in results):
            raise _Unsupported("its results are not all tensors")
        return results

    def _move(self, node: onnx.NodeProto, operands: list[_Value | None]) -> list[_Value]:
        count = len(operands) if node.op_type == "Concat" else 1
        if any(isinstance(operand, _Computed) for operand in operands[count:]):
            raise _Unsupported("its shape or indices depend on the input")
        moved = {n: self.computed(o) for n, o in zip(node.input, operands[:count], strict=False) if o}
        feeds = {n: o.array for n, o in zip(node.input, operands, strict=True) if isinstance(o, _Known)}
        start = 0
        for name, source in moved.items():
            feeds[name] = np.arange(start, start := start + source.size, dtype=np.float64).reshape(source.shape)
        return [self.pick(list(moved.values()), picks.astype(np.int64)) for picks in self._run(node, feeds)]

    def add(self, node: net.Node, shape: Shape) -> _Computed:
        self.nodes.append(node)
        return _Computed(len(self.nodes) - 1, shape)

    def pick(self, sources: Sequence[_Computed], picks: Array) -> _Computed:
        flat = picks.ravel()
        if len(sources) == 1 and np.array_equal(flat, np.arange(self.nodes[sources[0].node].size)):
            return _Computed(sources[0].node, picks.shape)
        return self.add(net.Index(flat.size, tuple(source.node for source in sources), flat), picks.shape)

    def computed(self, value: _Value) -> _Computed:
        if isinstance(value, _Computed):
            return value
        return self.add(net.Constant(value.array.size, self._weight(value)), value.shape)

    def _weight(self, value: _Known) -> str:
        name = f"file:{value.name}" if value.name else f"derived:{len(self.weights)}"
        self.weights[name] = value.array.astype(np.float64)
        if not np.isfinite(self.weights[name]).all():
            raise PropcError(f"{self.origin}: the weight `{value.name or name}` is not finite")
        return name

    def _rearranged(self, value: _Computed, change: Callable[[Array], Array]) -> _Computed:
        return self.pick([value], change(np.arange(value.size).reshape(value.shape)))

    def _broadcast(self, value: _Value, shape: Shape) -> _Computed:
        return self._rearranged(self.computed(value), lambda numbers: np.broadcast_to(numbers, shape))

    def _add(self, *terms: _Value) -> _Computed:
        shape = np.broadcast_shapes(*(term.shape for term in terms))
        return self.add(net.Sum(math.prod(shape), tuple(self._broadcast(t, shape).node for t in terms)), shape)

    def _multiply(self, left: _Value, right: _Value) -> _Computed:
        value, factor = (right, left) if isinstance(left, _Known) else (left, right)
        if not isinstance(factor, _Known):
            raise _Unsupported("both of its operands depend on the input")
        shape = np.broadcast_shapes(value.shape, factor.shape)
        weight = self._weight(_Known(np.broadcast_to(factor.array, shape).ravel()))
        return self.add(net.Scale(math.prod(shape), self._broadcast(value, shape).node, weight), shape)

    def _times(self, value: _Value, factor: float) -> _Value:
        return value if factor == 1 else self._multiply(self.computed(value), _Known(np.array(factor)))

    def _divide(self, value: _Value, divisor: _Value) -> _Computed:
        if not isinstance(divisor, _Known) or not divisor.array.all():
            raise _Unsupported("its divisor is zero or depends on the input")
        return self._multiply(value, _Known(1 / divisor.array.astype(np.float64)))

    def _matmul(self, left: _Value, right: _Value, transposed: bool = False) -> _Computed:
        """`left @ right`, where `transposed` says that the constant operand is stored transposed."""
        value, matrix = (right, left) if isinstance(left, _Known) else (left, right)
        if not isinstance(matrix, _Known) or not isinstance(value, _Computed):
            raise _Unsupported("both of its operands depend on the input")
        if matrix.array.ndim > 2:
            raise _Unsupported("its weight has more than two axes")
        swap = value is right and len(value.shape) > 1
        if swap:
            value = self._rearranged(value, lambda numbers: numbers.swapaxes(-1, -2))
        if matrix.array.ndim == 1:
            weight, transposed, shape = self._weight(_Known(matrix.array[:, None])), False, value.shape[:-1]
        else:
            weight, transposed = self._weight(matrix), transposed != (matrix is left)
            shape = (*value.shape[:-1], matrix.shape[0 if transposed else 1])
        result = self.add(net.Dense(math.prod(shape), value.node, weight, transposed), shape)
        if swap and matrix.array.ndim == 2:
            return self._rearranged(result, lambda numbers: numbers.swapaxes(-1, -2))
        return result

    def _gemm(self, a: _Value, b: _Value, c: _Value | None = None, **attributes: Any) -> _Value:
        if isinstance(a, _Known) and isinstance(b, _Known):
            raise _Unsupported("only its bias depends on the input")
        operands, transposed = [a, b], False
        for place, key in enumerate(("transA", "transB")):
            operand = operands[place]
            if isinstance(operand, _Known):
                transposed = bool(attributes.get(key, 0))
            elif attributes.get(key, 0):
                operands[place] = self._rearranged(operand, np.transpose)
            elif len(operand.shape) == 1:  # ONNX Runtime reads a vector as one row.
                operands[place] = _Computed(operand.node, (1, operand.size))
        product = self._times(self._matmul(operands[0], operands[1], transposed), attributes.get("alpha", 1))
        return product if c is None else self._add(product, self._times(c, attributes.get("beta", 1)))

    def _batch_norm(self, value: _Value, *statistics: _Value, **attributes: Any) -> _Computed:
        known = [item.array.astype(np.float64) for item in statistics if isinstance(item, _Known)]
        if attributes.get("training_mode") or not attributes.get("spatial", 1) or len(known) < 4:
            raise _Unsupported("it does not use fixed statistics for each channel")
        scale, bias, mean, variance = (array.reshape(-1, *[1] * (len(value.shape) - 2)) for array in known)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + attributes.get("epsilon", float(np.float32(1e-5))))
        return self._add(self._multiply(self._add(value, _Known(-mean)), _Known(factor)), _Known(bias))

    def _dropout(self, value: _Value, _ratio: Any = None, training: _Value | None = None, **_: Any) -> _Value:
        if training is not None and not (isinstance(training, _Known) and not training.array.any()):
            raise _Unsupported("it is in training mode")
        return value

    def _cast(self, value: _Value, to: int, **_: Any) -> _Value:
        if to not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
            raise _Unsupported("it casts to a type other than float32 or float64")
        return value
