"""What a bound certificate is about: a graph and one box of inputs."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from propc.compiler.compiled import CompiledSpec
from propc.runtime.leaves.graph import Graph, read_graph
from propc.runtime.leaves.intervals import Interval
from propc.runtime.leaves.rounding import round_outward
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath
from propc.speclang.formula import TRUE
from propc.speclang.numbers import FloatType


@dataclass(frozen=True, slots=True)
class Problem:
    graph: Graph
    lo: list[Fraction]
    hi: list[Fraction]

    @staticmethod
    def of(model: StrPath, spec: CompiledSpec) -> Problem:
        """The spec gives only the box, in the numbers that the model sees. Its requirements are not read."""
        graph, (lo, hi) = read_graph(model), _single_box(spec)
        if len(lo) != graph.nodes[0].size:
            raise PropcError(f"the spec has {len(lo)} inputs, but {model} has {graph.nodes[0].size}")
        return Problem(graph, lo, hi)

    def in_format(self, dtype: FloatType) -> tuple[Graph, Interval]:
        return self.graph.in_format(dtype), Interval(*round_outward(self.lo, self.hi, dtype))


def _single_box(spec: CompiledSpec) -> tuple[list[Fraction], list[Fraction]]:
    found = None
    for prop in spec.members():
        region = prop.cases[0].region
        is_box = len(region.boxes) == 1 and region.condition is TRUE and region.shared is None
        if not is_box or len(prop.signature.runs) > 1:
            raise PropcError(f"the region of `{prop.name}` is not a single box on one run of a model")
        box = region.boxes[0].for_model(prop.signature)
        if not np.isfinite([box.lower.nearest, box.upper.nearest]).all():
            raise PropcError(f"`{prop.name}` leaves an input unbounded")
        ends = box.lower.fractions(), box.upper.fractions()
        if ends != (found := found or ends):
            raise PropcError("the spec has more than one box", hint="pick a property with `--property`")
    if not found:
        raise PropcError("the spec has no property, and so no box")
    return found
