"""Network and head as one ONNX graph, with queries on its margin for other verifiers."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import Case, CompiledProperty, CompiledSpec, Requirement
from propc.compiler.equivalence import spec_margins
from propc.compiler.model import Model
from propc.compiler.onnx_graph import Graph
from propc.compiler.onnx_head import IR_VERSION, OPSET, SPEC_KEY, add_head, batch_of
from propc.compiler.onnx_inputs import default_shapes
from propc.compiler.onnx_io import Session, opset_of
from propc.compiler.readback import head_nodes
from propc.compiler.regions import Region
from propc.compiler.storage import dump_spec
from propc.compiler.system import Models, System
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError
from propc.speclang.formula import Atom
from propc.speclang.limits import MAX_FUSED_MEMBERS
from propc.speclang.numbers import Ints
from propc.speclang.spec import Signature, Tensor

if TYPE_CHECKING:
    from propc.compiler.torch_model import TorchModel

CUT_KEY = "propc.network"
DENSE_LIMIT = 1 << 22  # Other verifiers read plain matrices best.


@dataclass(frozen=True, slots=True)
class Fused:
    graph: onnx.ModelProto
    spec: CompiledSpec  # With each member of a family as a property of its own.
    circuit: Circuit
    queries: list[CompiledProperty]  # For each property: its margins are positive, on the graph's own input.
    head_inputs: tuple[str, str]  # The tensors that the head reads as `x` and `y`.


def fuse(spec: CompiledSpec, models: Models, export: Callable[[TorchModel], Model] | None = None) -> Fused:
    """`export` gives a module's ONNX form, which is compared with the module itself."""
    if any(prop.member_count > MAX_FUSED_MEMBERS for prop in spec.properties):
        raise PropcError(
            f"a fused graph has a query for each member of a family, and takes {MAX_FUSED_MEMBERS} at most"
        )
    spec = replace(spec, properties=tuple(spec.members()))
    signature, shared = spec.properties[0].signature, spec.properties[0].cases[0].region.shared
    for prop in spec.properties:
        if prop.signature != signature or not np.array_equal(prop.cases[0].region.shared, shared):  # type: ignore[arg-type]
            message = f"`{spec.properties[0].name}` and `{prop.name}` need different networks or share other inputs"
            raise PropcError(message, hint="choose one with `--property`")
    system = models.system(signature, shared)
    singles = [model for model in system.models if model.dtype == np.float32]
    exported = (model if isinstance(model, Model) else export and export(model) for model in singles)
    models_run = [model for model in exported if model]
    if len(models_run) < len(system.models):
        raise PropcError("only a float32 ONNX model can be fused with a head")
    distinct = np.unique(system.shared)
    circuit = Circuit.of(spec)
    graph, head_inputs = _build(system, models_run, circuit, distinct)
    helper.set_model_props(graph, {**{p.key: p.value for p in graph.metadata_props}, SPEC_KEY: dump_spec(spec)})
    _compare(graph, spec, circuit, system, distinct)
    return Fused(graph, spec, circuit, list(_queries(spec, distinct)), head_inputs)


def input_shape(fused: onnx.ModelProto) -> tuple[int, ...]:
    """With a batch of one."""
    return tuple(max(1, axis.dim_value) for axis in fused.graph.input[0].type.tensor_type.shape.dim)


def network_digest(graph: onnx.GraphProto, starts: list[str]) -> str:
    """A hash of everything in a fused graph that is not its head."""
    head = head_nodes(graph, starts)
    own = {name for node in head for name in (*node.input, *node.output)} - set(starts)
    digest = hashlib.sha256()
    parts = [node for node in graph.node if own.isdisjoint(node.output)]
    for part in (*parts, *(weight for weight in graph.initializer if weight.name not in own), *graph.input):
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def _prepared(model: Model, opset: int, prefix: str) -> onnx.ModelProto:
    """A copy at `opset`, with its names prefixed and its weights no longer listed as inputs."""
    proto = copy.deepcopy(model.proto)
    inputs = [value for value in model.proto.graph.input if value.name in model.input_shapes]
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, IR_VERSION)
    try:
        if opset_of(proto, OPSET) != opset:
            proto = onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise PropcError(f"cannot bring {model.origin} to opset {opset}: {error}") from error
    return onnx.compose.add_prefix(proto, prefix, inplace=True)


def _build(
    system: System, models: list[Model], circuit: Circuit, distinct: Ints
) -> tuple[onnx.ModelProto, tuple[str, str]]:
    graph, opset = Graph(DENSE_LIMIT, "propc/"), max(7, *(opset_of(model.proto, OPSET) for model in models))
    prefixes = [f"{run.name or 'network'}." for run in system.signature.runs]
    protos = [_prepared(model, opset, prefix) for model, prefix in zip(models, prefixes, strict=True)]
    has_one_input = len(protos) == len(protos[0].graph.input) == 1 and len(distinct) == circuit.input_size
    keeps_input = has_one_input and models[0].input_shapes == default_shapes(models[0].proto.graph)
    source = protos[0].graph.input[0] if keeps_input else batch_of("propc/input", len(distinct), 1)
    blocks = []
    for model, proto, feed, order in zip(models, protos, system.feeds, system.orders, strict=True):
        if not keeps_input:
            parts = np.split(np.searchsorted(distinct, feed), np.cumsum(model.input_sizes[:-1], dtype=np.int64))
            for value, shape, picks in zip(proto.graph.input, model.input_shapes.values(), parts, strict=True):
                graph.add("Reshape", graph.pick(source.name, len(distinct), picks), np.array(shape, np.int64))
                graph.nodes[-1].output[0] = value.name
        graph.nodes += proto.graph.node
        graph.constants += proto.graph.initializer
        flat = [_flat(graph, *output) for output in zip(proto.graph.output, model.output_shapes, strict=True)]
        blocks.append(graph.pick(flat[0] if len(flat) == 1 else graph.add("Concat", *flat, axis=1), len(order), order))
    y, x = blocks[0] if len(blocks) == 1 else graph.add("Concat", *blocks, axis=1), ""
    if circuit.reads_inputs:
        x = _flat(graph, source, next(iter(models[0].input_shapes.values())) if keeps_input else (1, len(distinct)))
        x = graph.pick(x, len(distinct), np.searchsorted(distinct, system.shared))
    add_head(graph, circuit, x, y)

    axes = source.type.tensor_type.shape.dim
    batch = (axes[0].dim_param or "batch") if len(axes) > 1 and not axes[0].dim_value else 1
    margin = batch_of("margin", len(circuit.gates.roots), batch)
    domains = {entry.domain: entry.version for proto in protos for entry in proto.opset_import} | {"": opset}
    fused = helper.make_model(
        helper.make_graph(graph.nodes, "propc_fused", [source], [margin], graph.constants),
        opset_imports=[helper.make_opsetid(*entry) for entry in domains.items() if entry[0] != "ai.onnx"],
        ir_version=max(proto.ir_version for proto in protos),
        producer_name="propc",
    )
    helper.set_model_props(
        fused, {CUT_KEY: json.dumps({"x": x, "y": y, "sha256": network_digest(fused.graph, [x, y])})}
    )
    return fused, (x, y)


def _flat(graph: Graph, value: onnx.ValueInfoProto, shape: tuple[int, ...]) -> str:
    """The tensor as a float32 batch of vectors."""
    name = value.name
    if value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
        name = graph.add("Cast", name, to=onnx.TensorProto.FLOAT)
    if len(shape) == 2 and shape[0] == 1:
        return name
    if len(shape) > 2 and shape[0] == 1:
        return graph.add("Flatten", name, axis=1)
    return graph.add("Reshape", name, np.array([-1, np.prod(shape, dtype=np.int64)], np.int64))


def _compare(graph: onnx.ModelProto, spec: CompiledSpec, circuit: Circuit, system: System, distinct: Ints) -> None:
    """The head is proved elsewhere. This shows that it is wired to the right tensors."""
    session, source, shape = Session(graph, "the fused graph"), graph.graph.input[0], input_shape(graph)
    boxes = [box.for_model(system.signature) for box in spec.properties[0].cases[0].region.boxes[:1]]
    points = np.random.default_rng(0).normal(size=(8, system.signature.input_size))
    for box in boxes:
        lower, upper = box.lower.nearest, box.upper.nearest
        points = np.clip(points, lower, upper)
        if np.isfinite([lower, upper]).all():
            points = np.vstack([points, lower, upper, (lower + upper) / 2])
    with np.errstate(all="ignore"):
        x = points[:, system.shared].astype(np.float32).astype(np.float64)
        y = np.array([system.run(point) for point in x])
        found = np.array([session.run({source.name: p[distinct].astype(np.float32).reshape(shape)})[0] for p in x])
        expected = spec_margins(spec, x, y, np.zeros(len(x), np.int64))
        largest = np.bincount(circuit.entry_rows, np.abs(circuit.entries.nearest), minlength=1).max()
        size = largest * max(np.abs(x).max(), np.abs(y).max()) + np.abs(circuit.offsets.nearest).max()
        if found.size != expected.size or (np.abs(found.reshape(expected.shape) - expected) > 1e-4 * size).any():
            raise PropcError("the fused graph disagrees with the model followed by the spec, so it is not written")


def _queries(spec: CompiledSpec, distinct: Ints) -> Iterator[CompiledProperty]:
    margins = sum(prop.width for prop in spec.properties)
    signature, first = Signature((Tensor("X", (len(distinct),)),), (Tensor("Y", (margins,)),)), FIRST_OUTPUT
    closed = np.zeros(len(distinct), np.bool_)
    for prop in spec.properties:
        boxes = tuple(box.for_model(prop.signature).take(distinct) for box in prop.cases[0].region.boxes)
        # Not every verifier reads `<`. Closing the ends only adds points, as a margin of zero does.
        boxes = tuple(replace(box, lower_open=closed, upper_open=closed) for box in boxes)
        own = range(first, first := first + prop.width)
        requirements = tuple(Requirement(Atom(Affine.variable(margin), strict=True)) for margin in own)
        yield CompiledProperty(prop.name, signature, (Case(Region(boxes), requirements),), None, prop.description)
