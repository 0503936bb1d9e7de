"""A plain property as one ONNX graph with a scalar margin, and a VNN-LIB query on that margin."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from propc.compiler.binding import Port
from propc.compiler.compiled import Case, CompiledProperty, CompiledSpec, Requirement
from propc.compiler.fused import fuse, input_shape
from propc.compiler.model import Model
from propc.compiler.net_export import Interface, export_net
from propc.compiler.passes import Simplifier
from propc.compiler.readback import prove_head
from propc.compiler.system import Models
from propc.compiler.vnnlib_export import format_query
from propc.speclang.formula import And
from propc.speclang.spec import Run, Signature, Tensor

if TYPE_CHECKING:
    from propc.compiler.torch_model import TorchModel

NETWORK = "N"


@dataclass(frozen=True, slots=True)
class Question:
    """`query` is `unsat` if the graph's margin is positive on all of the region's boxes."""

    graph: bytes
    query: bytes


def pose(prop: CompiledProperty, models: Models, vnnlib_version: int) -> Question:
    (case,) = prop.cases
    together = Requirement(Simplifier()(And(tuple(requirement.formula for requirement in case.requirements))))
    names = tuple(dict.fromkeys(run.model for run in prop.signature.runs))
    spec = CompiledSpec((replace(prop, cases=(Case(case.region, (together,)),)),), "real", names)
    fused = fuse(spec, models, _exported)
    prove_head(fused.graph, fused.circuit, "the fused graph", *fused.head_inputs)
    signature = Signature((Tensor("X", input_shape(fused.graph)),), (Tensor("Y", (1, 1)),), (Run(model=NETWORK),))
    query = format_query([replace(fused.queries[0], signature=signature)], vnnlib_version, "real")
    return Question(fused.graph.SerializeToString(), query.encode())


def _exported(module: TorchModel) -> Model:
    shape, *others = module.shapes
    is_batched = not others and len(shape) > 1 and shape[0] == 1
    inputs = [Port("input", shape if is_batched else (1, sum(module.input_sizes)))]
    interface = Interface(inputs, np.float32, [Port("output", (1, sum(module.output_sizes)))], ["float32"], True)
    with np.errstate(over="ignore"):
        return Model(export_net(module.net, interface, for_solvers=True), module.origin)
