"""The ONNX back end: margins from affine operators and `Relu` alone."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledSpec
from propc.compiler.gates import Gates
from propc.compiler.onnx_graph import Graph
from propc.compiler.onnx_io import Session
from propc.compiler.relu_form import relu_stages
from propc.compiler.storage import dump_spec
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, Ints

SPEC_KEY = "propc.spec"
OPSET, IR_VERSION = 13, 7  # Old enough for other verifiers to read.
_DENSE_LIMIT = 1 << 10


def build_head(spec: CompiledSpec, circuit: Circuit) -> onnx.ModelProto:
    graph = Graph(_DENSE_LIMIT)
    add_head(graph, circuit, "x", "y")
    inputs = [batch_of("y", circuit.output_size)]
    if circuit.reads_inputs:
        inputs.append(batch_of("x", circuit.input_size))
    if circuit.members:
        inputs.append(helper.make_tensor_value_info("member", TensorProto.INT64, ["batch"]))
    margin = batch_of("margin", sum(prop.width for prop in spec.properties))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "propc_spec", inputs, [margin], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="propc",
    )
    helper.set_model_props(model, {SPEC_KEY: dump_spec(spec)})
    return model


def batch_of(name: str, size: int, batch: str | int = "batch") -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, size])


def add_head(graph: Graph, circuit: Circuit, x: str, y: str) -> None:
    """Add the nodes from `x` and `y` to `margin`."""
    margins = _gates(graph, _rows(graph, circuit, x, y), circuit.gates)
    if circuit.members:
        graph.add("GatherElements", margins, graph.add("Gather", circuit.members.roots, "member"), axis=1)
    graph.nodes[-1].output[0] = "margin"


def _rows(graph: Graph, circuit: Circuit, x: str, y: str) -> str:
    entries, count = _finite(circuit.entries.round_to_nearest(np.float32)), len(circuit.offsets)
    offsets = _finite(circuit.offsets.round(np.float32, up=False).astype(np.float32))
    rows, columns, on_x = (circuit.entry_rows, circuit.entry_columns, circuit.entry_columns < circuit.input_size)
    on_y = rows[~on_x], columns[~on_x] - circuit.input_size, entries[~on_x]
    values = graph.linear(y, (count, circuit.output_size), *on_y, offsets)
    if on_x.any():
        values = graph.add(
            "Add", values, graph.linear(x, (count, circuit.input_size), rows[on_x], columns[on_x], entries[on_x])
        )
    if circuit.members and (moving := len(circuit.members.rows)):
        own = graph.add("Gather", _finite(circuit.members.offsets_rounded_down()), "member")
        placed = graph.linear(
            own, (count, moving), circuit.members.rows, np.arange(moving), np.ones(moving, np.float32)
        )
        values = graph.add("Add", values, placed)
    return values


def _finite(numbers: Array) -> Array:
    if not np.isfinite(numbers).all():
        raise PropcError("a number in this spec is too large for a float32 graph")
    return numbers


def _gates(graph: Graph, values: str, gates: Gates) -> str:
    for stage in relu_stages(gates):
        excess = graph.add("Relu", graph.linear(values, *stage.differences))
        values = graph.add("Add", graph.pick(values, stage.width, stage.kept), graph.linear(excess, *stage.steps))
    levels, roots = gates.schedule
    return values if levels else graph.pick(values, gates.leaves, roots)


def head_margins(model: onnx.ModelProto, origin: str, x: Array, y: Array, member: Ints) -> Array:
    feeds: dict[str, Array] = {"x": x.astype(np.float32), "y": y.astype(np.float32), "member": member}
    bare = helper.make_model(model.graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return Session(bare, origin).run({value.name: feeds[value.name] for value in model.graph.input})[0]
