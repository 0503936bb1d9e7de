"""An ONNX model as TorchLean's numbered graph of flat vectors."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from propc.compiler.onnx_io import read_onnx
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Array, FloatType

# Each operator's kind of node, and the attributes that it may carry.
_OPERATORS: dict[str, tuple[str, tuple[str, ...]]] = {
    "Gemm": ("linear", ("alpha", "beta", "transA", "transB")),
    "MatMul": ("matmul", ()),
    "Flatten": ("flatten", ("axis",)),
    "Reshape": ("reshape", ("allowzero",)),
    "Squeeze": ("reshape", ("axes",)),
    "Unsqueeze": ("reshape", ("axes",)),
    "Identity": ("reshape", ()),
    "Concat": ("concat", ("axis",)),
    "Constant": ("const", ("value",)),
    "Add": ("add", ()),
    "Sub": ("sub", ()),
    "Mul": ("mulElem", ()),
    "Max": ("maxElem", ()),
    "Min": ("minElem", ()),
    "Relu": ("relu", ()),
    "Abs": ("abs", ()),
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Sin": ("sin", ()),
    "Cos": ("cos", ()),
}
_BINARY = ("add", "sub", "mulElem", "maxElem", "minElem")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    kind: str
    name: str  # Of the ONNX tensor that it computes.
    size: int
    parents: tuple[int, ...] = ()
    # A layer's matrix, outputs by inputs, and its bias. A constant's values. A concatenation's order.
    arrays: tuple[Array, ...] = ()


@dataclass(frozen=True, slots=True)
class Graph:
    """Node 0 is the input, and parents come before their children."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def find(self, node: int | str | None) -> int:
        """The number of a node given by number or tensor name, or of the only output."""
        if node is None and len(self.outputs) != 1:
            raise PropcError(f"the model has {len(self.outputs)} outputs", hint="pick one with `--node`")
        wanted = self.outputs[0] if node is None else str(node)
        numbers = {each.name: number for number, each in enumerate(self.nodes)}
        if node is not None:
            numbers |= {str(number): number for number in range(len(self.nodes))}
        if wanted not in numbers:
            raise PropcError(f"the model has no node `{wanted}`", hint="`propc leaves list --model` shows its nodes")
        return numbers[wanted]

    def in_format(self, dtype: FloatType) -> Graph:
        """With parameters of this type. Rounding them would check another network, so that is refused."""

        def cast(node: Node, array: Array) -> Array:
            with np.errstate(over="ignore"):
                narrow = array.astype(dtype)
            if (narrow != array).any():
                raise PropcError(f"the parameters of `{node.name}` are not {np.dtype(dtype)} numbers")
            return narrow

        nodes = (
            n if n.kind == "concat" else replace(n, arrays=tuple(cast(n, a) for a in n.arrays)) for n in self.nodes
        )
        return Graph(tuple(nodes), self.outputs)


def read_graph(path: StrPath) -> Graph:
    model = read_onnx(path)
    try:
        return _Reader(model).graph()
    except PropcError as error:
        raise PropcError(f"{path}: {error.message}", hint=error.hint) from None
    except (
        ValueError,
        TypeError,
        KeyError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
    ) as error:
        raise PropcError(f"{path} is not a valid model: {str(error).strip()}") from error


def _require_supported(node: onnx.NodeProto) -> None:
    if node.domain or node.op_type not in _OPERATORS:
        name = f"{node.domain}.{node.op_type}".lstrip(".")
        raise PropcError(
            f"the operator `{name}` has no replay rule", hint=f"supported: {', '.join(sorted(_OPERATORS))}"
        )
    for attribute in node.attribute:
        if attribute.name not in _OPERATORS[node.op_type][1]:
            raise PropcError(f"the attribute `{attribute.name}` of `{node.op_type}` has no replay rule")


def _shapes(model: onnx.ModelProto, source: onnx.ValueInfoProto) -> dict[str, tuple[int, ...]]:
    """Every tensor's fixed shape for a batch of one. Shapes that the file states for results are not believed."""
    for batch in source.type.tensor_type.shape.dim[:1]:
        batch.dim_value = max(batch.dim_value, 1)
    del model.graph.value_info[:], model.graph.output[:]
    onnx.checker.check_model(model)
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    tensors = {value.name: value.type.tensor_type for value in (*inferred.input, *inferred.value_info)}
    return {name: tuple(dim.dim_value for dim in t.shape.dim) for name, t in tensors.items() if t.HasField("shape")}


class _Reader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._steps = list(model.graph.node)
        for step in self._steps:
            _require_supported(step)
        self._outputs = tuple(output.name for output in model.graph.output)
        self._readers = Counter([*self._outputs, *(name for step in self._steps for name in step.input)])
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in self._constants]
        if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in _FLOATS:
            raise PropcError("the model must have exactly one input, of float32 or float64")
        self._shapes = _shapes(model, inputs[0])
        self._nodes: list[Node] = []
        self._numbers: dict[str, int] = {}
        self._add("input", inputs[0].name)

    def graph(self) -> Graph:
        for step in self._steps:
            kind, name, operands = _OPERATORS[step.op_type][0], step.output[0], list(step.input)
            options = {attribute.name: helper.get_attribute_value(attribute) for attribute in step.attribute}
            if kind == "const":
                self._constants[name] = numpy_helper.to_array(options["value"])
            elif kind in ("linear", "matmul"):
                self._layer(kind, name, operands, options)
            elif kind == "concat":
                self._concat(name, operands, options.get("axis", 1))
            elif kind not in _BINARY:
                self._add(kind, name, (self._operand(operands[0]),))
            elif not (kind == "add" and self._add_as_bias(name, operands)):
                self._binary(kind, name, operands)
        return Graph(tuple(self._nodes), self._outputs)

    def _shape(self, name: str) -> tuple[int, ...]:
        shape = self._constants[name].shape if name in self._constants else self._shapes.get(name, (0,))
        if min(shape, default=1) < 1 or math.prod(shape) > MAX_TENSOR_SIZE:
            raise PropcError(f"`{name}` must have a fixed shape of 1 to {MAX_TENSOR_SIZE} elements")
        return shape

    def _size(self, name: str) -> int:
        return math.prod(self._shape(name))

    def _add(self, kind: str, name: str, parents: tuple[int, ...] = (), *arrays: Array) -> None:
        self._numbers[name] = len(self._nodes)
        self._nodes.append(Node(kind, name, self._size(name), parents, arrays))

    def _parameter(self, name: str) -> Array:
        values = self._constants.get(name)
        if values is None or values.dtype not in (np.float32, np.float64) or not np.isfinite(values).all():
            raise PropcError(f"`{name}` must be a constant of finite float32 or float64 numbers")
        return values

    def _spread(self, name: str, over: str) -> Array:
        return np.broadcast_to(self._parameter(name), self._shape(over)).ravel()

    def _operand(self, name: str, over: str | None = None) -> int:
        """A constant becomes a new node wherever it is used, broadcast to the shape of `over`."""
        if name not in self._constants:
            return self._numbers[name]
        values = self._spread(name, over or name)
        self._nodes.append(Node("const", name, len(values), (), (values,)))
        return len(self._nodes) - 1

    def _layer(self, kind: str, name: str, operands: list[str], options: dict[str, Any]) -> None:
        if (options.get("alpha", 1), options.get("beta", 1), options.get("transA", 0)) != (1, 1, 0):
            raise PropcError(f"`Gemm` for `{name}` has a replay rule only with alpha = beta = 1 and transA = 0")
        weight = self._parameter(operands[1])
        weight = weight if options.get("transB") else weight.T
        if weight.shape != (self._size(name), self._size(operands[0])):
            raise PropcError(f"`{name}` must be the product of one row and a constant matrix")
        bias = self._spread(operands[2], name) if any(operands[2:]) else np.zeros(len(weight), weight.dtype)
        self._add(kind, name, (self._operand(operands[0]),), weight, bias)

    def _add_as_bias(self, name: str, operands: list[str]) -> bool:
        """Join the `Add` of a constant to a `MatMul` that nothing else reads, which is how exporters write a layer."""
        product, bias = sorted(operands, key=self._constants.__contains__)
        if product in self._constants or bias not in self._constants or self._readers[product] > 1:
            return False
        node = self._nodes[number := self._numbers[product]]
        if node.kind != "matmul" or node.size != self._size(name):
            return False
        self._nodes[number] = Node("linear", name, node.size, node.parents, (node.arrays[0], self._spread(bias, name)))
        self._numbers[name] = number
        return True

    def _binary(self, kind: str, name: str, operands: list[str]) -> None:
        parents = tuple(self._operand(operand, name) for operand in operands)
        if [self._nodes[parent].size for parent in parents] != [self._size(name)] * 2:
            raise PropcError(f"`{name}` must have two operands, and only a constant may be broadcast")
        self._add(kind, name, parents)

    def _concat(self, name: str, operands: list[str], axis: int) -> None:
        sizes = list(map(self._size, operands))
        places = np.split(np.arange(self._size(name)), np.cumsum(sizes[:-1], dtype=np.int64))
        order = np.concatenate([p.reshape(self._shape(o)) for p, o in zip(places, operands, strict=True)], axis)
        self._add("concat", name, tuple(map(self._operand, operands)), order.ravel())
