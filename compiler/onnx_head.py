"""The ONNX back end: margins from affine operators and `Relu` alone."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledSpec
from propc.compiler.onnx_io import Session
from propc.compiler.storage import dump_spec, load_spec
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, Ints

_METADATA_KEY = "propc.spec"
_OPSET, _IR_VERSION = 13, 7  # Old enough for other verifiers to read.
_SMALL_MATRIX = 1 << 16


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *operands: str | Array, **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        output = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _constant(self, array: Array) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def build_head(spec: CompiledSpec) -> onnx.ModelProto:
    circuit, graph = spec.circuit, _Graph()
    levels, roots = circuit.gates.schedule
    values = _rows(graph, circuit)
    for level in levels:
        left, right = (graph.add("Gather", values, side, axis=1) for side in (level.left, level.right))
        # max(a, b) = a + relu(b - a) and min(a, b) = a - relu(a - b). Rounding cannot flip their sign.
        sign = np.where(level.is_max, 1, -1).astype(np.float32)
        excess = graph.add("Relu", graph.add("Mul", graph.add("Sub", right, left), sign))
        gates = graph.add("Add", left, graph.add("Mul", excess, sign))
        values = graph.add("Concat", values, gates, axis=1)
    if levels or not np.array_equal(roots, np.arange(circuit.gates.leaves)):
        graph.add("Gather", values, roots, axis=1)
    graph.nodes[-1].output[0] = "margin"

    inputs = [_batch_of("y", circuit.output_size)]
    if circuit.reads_inputs:
        inputs.append(_batch_of("x", circuit.input_size))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "propc_spec", inputs, [_batch_of("margin", len(roots))], graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="propc",
    )
    helper.set_model_props(model, {_METADATA_KEY: dump_spec(spec)})
    return model


def _batch_of(name: str, size: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size])


def _rows(graph: _Graph, circuit: Circuit) -> str:
    with np.errstate(over="ignore"):
        entries = circuit.entries.nearest.astype(np.float32)
    offsets = circuit.offsets.round(np.float32, up=False).astype(np.float32)
    if not (np.isfinite(entries).all() and np.isfinite(offsets).all()):
        raise PropcError("a number in this spec is too large for a float32 graph")
    skipped = 0 if circuit.reads_inputs else circuit.input_size
    source = "y" if skipped else graph.add("Concat", "x", "y", axis=1)
    columns, width = circuit.entry_columns - skipped, circuit.input_size + circuit.output_size - skipped
    if len(offsets) * width <= max(_SMALL_MATRIX, 8 * len(entries)):
        matrix = np.zeros((len(offsets), width), np.float32)
        matrix[circuit.entry_rows, columns] = entries
        return graph.add("Gemm", source, matrix, offsets, transB=1)
    return graph.add("Add", _sparse_product(graph, source, circuit.entry_rows, columns, entries, len(offsets)), offsets)


def _sparse_product(graph: _Graph, source: str, rows: Ints, columns: Ints, entries: Array, count: int) -> str:
    """Rows of like length are padded to one block, so that the graph grows with the entries alone."""
    lengths = np.bincount(rows, minlength=count)
    starts = np.cumsum(lengths) - lengths
    widths = 2 ** np.ceil(np.log2(np.maximum(lengths, 1))).astype(np.int64)
    columns, entries = np.append(columns, 0), np.append(entries, np.float32(0))
    blocks = []
    for width in np.unique(widths):
        block, steps = widths == width, np.arange(width)
        picked = np.where(steps < lengths[block, None], starts[block, None] + steps, -1)
        products = graph.add("Mul", graph.add("Gather", source, columns[picked], axis=1), entries[picked])
        blocks.append(graph.add("ReduceSum", products, np.array([2], np.int64), keepdims=0))
    order = np.argsort(np.argsort(widths, kind="stable"))
    return graph.add("Gather", graph.add("Concat", *blocks, axis=1), order, axis=1)


def head_margins(model: onnx.ModelProto, origin: str, x: Array, y: Array) -> Array:
    names = {value.name for value in model.graph.input}
    feeds = {name: values.astype(np.float32) for name, values in (("x", x), ("y", y)) if name in names}
    return Session(model, origin).run(feeds)[0]


def stored_spec(model: onnx.ModelProto, origin: str) -> CompiledSpec:
    for entry in model.metadata_props:
        if entry.key == _METADATA_KEY:
            return load_spec(entry.value, origin)
    hint = "the network goes after `--model`; a spec comes from `propc compile`"
    raise PropcError(f"{origin} is an ONNX graph, but not a compiled spec", hint=hint)
