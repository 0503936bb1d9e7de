"""Properties written in Python, and how any kind of spec is compiled for a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from propc.compiler.compiled import CompiledSpec, compile_spec
from propc.compiler.matrices import region_arrays
from propc.speclang import formula as ir
from propc.speclang.affine import FIRST_OUTPUT
from propc.speclang.builder import BadValue, Box, Condition, Misuse
from propc.speclang.errors import PropcError
from propc.speclang.files import InputFile
from propc.speclang.numbers import Rationals, exact_texts
from propc.speclang.spec import Arithmetic, Property, Signature, Spec, Tensor, Variant

if TYPE_CHECKING:
    from propc.compiler.system import ModelSources
    from propc.penalty import Penalty


class Compilable:
    """What can be trained against or certified."""

    input_shape: tuple[int, ...] | None = None  # Of one sample, where the spec's own tensors do not say.
    arithmetic: Arithmetic | None = None
    files: frozenset[InputFile] = frozenset()  # Those that it was read from, which no output may replace.

    def compiled_for(self, model: ModelSources, input_shape: Sequence[int] | None = None) -> CompiledSpec:
        raise NotImplementedError

    def loss(self, model: ModelSources, method: str = "CROWN-IBP", **options: Any) -> Penalty:
        """A function of no arguments that gives the property term, for use in any training loop."""
        from propc.penalty import Penalty

        return Penalty(self, model, method, **options)


class PropertySpec(Compilable):
    """Holds if `formula` is true at every point of every box of `domains`."""

    def __init__(self, name: str, formula: Condition, domains: Box | Iterable[Box]) -> None:
        self.name, self.formula = name, formula
        self.domains = tuple(domains) if isinstance(domains, Iterable) else (domains,)
        self._compiled: CompiledSpec | None = None
        if not isinstance(formula, Condition) or not all(isinstance(box, Box) for box in self.domains):
            raise Misuse("a `PropertySpec` takes a name, a formula over `Outputs()`, and a list of `Box`es")
        if not isinstance(name, str) or not name or len({box.shape for box in self.domains}) != 1:
            raise BadValue("a `PropertySpec` needs a name, and one or more boxes of the same shape")
        self.input_shape = self.domains[0].shape

    @staticmethod
    def of(compiled: CompiledSpec, input_shape: Sequence[int] | None) -> PropertySpec:
        """A view of a query. `domains` are rounded outward, and training and proofs use the exact query."""
        first, regions = compiled.properties[0], region_arrays(compiled)
        shape = tuple(input_shape or (first.signature.input_size,))
        if np.prod(shape) != first.signature.input_size:
            raise PropcError(f"the shape {list(shape)} does not hold the query's {first.signature.input_size} inputs")
        if not len(regions["lower"]) or not np.isfinite([regions["lower"], regions["upper"]]).all():
            raise PropcError(f"the region of `{first.name}` is empty or unbounded")
        ends = zip(regions["lower"], regions["upper"], strict=True)
        boxes = [Box(lower.reshape(shape), upper.reshape(shape)) for lower, upper in ends]
        spec = PropertySpec(first.name, Condition(ir.And(first.member(0).cases[0].goals)), boxes)
        spec._compiled, spec.arithmetic = compiled, compiled.arithmetic
        return spec

    def __repr__(self) -> str:
        return f"<PropertySpec {self.name}: {len(self.domains)} box(es)>"

    def compiled_for(self, model: ModelSources, input_shape: Sequence[int] | None = None) -> CompiledSpec:
        from propc.compiler.system import ModelFile

        if self._compiled:
            return self._compiled
        inputs = (Tensor("x", self.domains[0].shape),)
        source = ModelFile(model, input_shape or self.input_shape)  # type: ignore[arg-type]
        outputs = sum(source.model(Signature(inputs, ())).output_sizes)
        for node in ir.nodes([self.formula.formula]):
            if (
                isinstance(node, ir.Atom)
                and node.margin.terms
                and (index := node.margin.terms[-1][0] - FIRST_OUTPUT) >= outputs
            ):
                raise PropcError(f"`{self.name}` reads output {index}, and the model has {outputs}")
        variant = Variant(ir.Or(tuple(map(_bounds, self.domains))), self.formula.formula)
        return compile_spec(Spec((Property(self.name, Signature(inputs, (Tensor("y", (outputs,)),)), (variant,)),)))


def _bounds(box: Box) -> ir.Bounds:
    ends = np.concatenate([box.lower.ravel(), box.upper.ravel()])
    return ir.Bounds.between(Rationals.from_text(exact_texts(ends)))
