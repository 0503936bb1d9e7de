"""A property as tensors: groups of members that share the shape of their formula."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from propc.compiler import net
from propc.compiler.capture.weights import Weight
from propc.compiler.clauses import to_clauses
from propc.compiler.compiled import Case, CompiledProperty, CompiledSpec
from propc.compiler.differences import Differences
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.matrices import region_arrays
from propc.compiler.system import Models, System
from propc.compiler.torch_head import min_max_gates
from propc.compiler.torch_model import TorchModel
from propc.runtime.bounds.backward import Graph
from propc.runtime.bounds.constraints import Circuits, Constraints, member_offsets
from propc.runtime.bounds.linear import Weights, evaluate
from propc.runtime.bounds.lirpa import LirpaEngine
from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT
from propc.speclang.errors import PropcError
from propc.speclang.family import Family, Table
from propc.speclang.formula import Atom, Bounds, Formula, map_leaves
from propc.speclang.numbers import Array, Floats, Ints

Placement = tuple[torch.dtype, torch.device]


@dataclass(frozen=True, slots=True)
class Engine:
    """Who computes bounds, with auto_LiRPA's `bound_opts`."""

    name: str = "propc"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.name not in ("propc", "auto_lirpa"):
            raise PropcError(f"there is no engine `{self.name}`", hint="choose `propc` or `auto_lirpa`")
        if not isinstance(self.options.get("optimize_bound_args", {}), Mapping):
            raise PropcError("`optimize_bound_args` must be a dictionary")
        if not isinstance(self.slope_steps, int) or self.slope_steps < 0:
            raise PropcError(f"`iteration` must be a whole number, 0 or more, not {self.slope_steps!r}")

    @property
    def slope_steps(self) -> Any:
        return self.options.get("optimize_bound_args", {}).get("iteration", 20)


class Matrices(NamedTuple):
    on_outputs: Tensor  # Cases by rows by outputs.
    on_inputs: Tensor | None
    strict: Tensor
    offsets: Tensor  # Members by rows.
    case_of: Tensor  # By member.
    goals: torch.nn.Module  # From the rows' values to the goals' margins.
    goals_by_clause: torch.nn.Module


class Target:
    """`lower` and `upper` are its original boxes, and `member_of` gives each one's place in `members`.

    Its goals are the requirements alone. What the boxes cannot say of the inputs is in `constraints`.
    """

    def __init__(self, prop: CompiledProperty, cases: Mapping[int, Circuits], system: System, engine: Engine) -> None:
        self.property, self.system, self.engine = prop, system, engine
        self.graph, self._circuits = Graph(system.nodes), [case.goals for case in cases.values()]
        self.constraints = Constraints(list(cases.values())) if next(iter(cases.values())).region else None
        self.clauses = to_clauses(self._circuits[0].gates)
        by_case = [_members(prop, case) for case in cases]
        self.members = np.concatenate(by_case)
        self.case_of = np.repeat(np.arange(len(cases)), list(map(len, by_case)))
        self.differences = Differences.of(prop.cases[next(iter(cases))], system) if len(cases) == 1 else None
        self.lirpa = None
        if engine.name == "auto_lirpa":
            self.lirpa = LirpaEngine(system, any(circuit.reads_inputs for circuit in self._circuits), engine.options)
        self.lower: Floats = np.empty(0)
        self.upper: Floats = np.empty(0)
        self.member_of: Ints = np.empty(0, np.int64)
        self._matrices: dict[Placement, Matrices] = {}
        self._fixed_weights: dict[Placement, dict[int, Weights]] = {}

    @cached_property
    def single_graph(self) -> Graph:
        assert self.differences
        return Graph(self.differences.system.nodes)

    @property
    def placement(self) -> Placement:
        """That of the module as it is now. Half precision is too coarse for bounds."""
        for model in self.system.models:
            if isinstance(model, TorchModel):
                like = model.like
                return torch.promote_types(like.dtype, torch.float32), like.device
        return torch.float64, torch.device("cpu")

    def stored(self) -> dict[Weight, Tensor]:
        """The parameters and buffers of its modules."""
        modules = [model for model in self.system.models if isinstance(model, TorchModel)]
        return {weight: tensor for module in modules for weight, tensor in module.stored().items()}

    def run_weights(self, placement: Placement, stored: Mapping[Weight, Tensor] | None = None) -> list[Weights]:
        """`stored` takes the place of the modules' own tensors."""
        weights = dict(self._onnx_weights(placement))
        for model in self.system.models:
            if isinstance(model, TorchModel) and id(model) not in weights:
                weights[id(model)] = model.weights(*placement, stored)
        return [weights[id(model)] for model in self.system.models]

    def _onnx_weights(self, placement: Placement) -> dict[int, Weights]:
        """By the model's id."""
        if placement not in self._fixed_weights:
            dtype, device = placement
            nets = {id(model): model.net for model in self.system.models if not isinstance(model, TorchModel)}
            with torch.inference_mode(False):
                self._fixed_weights[placement] = {
                    key: {name: torch.tensor(array, dtype=dtype, device=device) for name, array in own.weights.items()}
                    for key, own in nets.items()
                }
        return self._fixed_weights[placement]

    def matrices(self, placement: Placement) -> Matrices:
        if placement not in self._matrices:
            with torch.inference_mode(False):
                self._matrices[placement] = self._build(*placement)
        return self._matrices[placement]

    def _build(self, dtype: torch.dtype, device: torch.device) -> Matrices:
        def stacked(arrays: list[Array]) -> Tensor:
            return torch.tensor(np.stack(arrays), dtype=dtype, device=device)

        pairs, offsets = [circuit.matrices() for circuit in self._circuits], member_offsets(self._circuits)
        blank = np.zeros((offsets.shape[1], self.system.signature.input_size))
        reads_inputs = any(on_inputs is not None for on_inputs, _ in pairs)
        return Matrices(
            on_outputs=stacked([on_outputs for _, on_outputs in pairs]),
            on_inputs=stacked([blank if own is None else own for own, _ in pairs]) if reads_inputs else None,
            strict=stacked([circuit.strict for circuit in self._circuits]).bool(),
            offsets=torch.tensor(offsets, dtype=dtype, device=device),
            case_of=torch.tensor(self.case_of, device=device),
            goals=min_max_gates(self._circuits[0].gates, _either_maximum).to(device),
            goals_by_clause=min_max_gates(self.clauses.gates, _either_maximum).to(device),
        )


def _either_maximum(left: Tensor, right: Tensor) -> Tensor:
    """On a tie `torch.max` gives each side half of the gradient, and those of `y > 1 or y < -1` cancel at zero."""
    return torch.stack([left, right]).max(0).values


def targets_of(spec: CompiledSpec, models: Models, engine: Engine, *, in_model_units: bool) -> Iterator[Target]:
    """With `in_model_units`, each row is divided by the standard deviation of what it reads."""
    for prop in spec.properties:
        prop = _in_model_units(prop) if in_model_units else prop
        regions = region_arrays(CompiledSpec((prop,), None, ()))
        _check_regions(prop, regions)
        groups: dict[tuple[object, System], dict[int, Circuits]] = defaultdict(dict)
        for number, case in enumerate(prop.cases):
            circuits = Circuits.of(_only_case(prop, number))
            groups[circuits.shape, models.system(prop.signature, case.region.shared)][number] = circuits
        for (_, system), cases in groups.items():
            target = Target(prop, cases, system, engine)
            own = np.isin(regions["box_member"], target.members)
            # Nothing reads an input that is shared from another, so it is pinned.
            is_read = system.shared == np.arange(prop.signature.input_size)
            target.lower, target.upper = regions["lower"][own] * is_read, regions["upper"][own] * is_read
            order = np.argsort(target.members)
            target.member_of = order[np.searchsorted(target.members[order], regions["box_member"][own])]
            _check_capture(target)
            yield target


def _members(prop: CompiledProperty, case: int) -> Ints:
    return np.flatnonzero(prop.family.variant_of == case) if prop.family else np.zeros(1, np.int64)


def only_members(prop: CompiledProperty, members: Ints) -> CompiledProperty:
    if prop.family is None:
        return prop
    family = Family(Table(tuple(block[members] for block in prop.family.table.blocks)), prop.family.variant_of[members])
    return replace(prop, family=family, source=prop.source and replace(prop.source, family=family))


def _only_case(prop: CompiledProperty, case: int) -> CompiledProperty:
    if not (family := only_members(prop, _members(prop, case)).family):
        return prop
    return replace(
        prop, cases=(prop.cases[case],), family=replace(family, variant_of=0 * family.variant_of), source=None
    )


def _in_model_units(prop: CompiledProperty) -> CompiledProperty:
    signature = prop.signature
    if not any(tensor.is_normalized for tensor in (*signature.inputs, *signature.outputs)):
        return prop

    def scaled(leaf: Atom | Bounds) -> Formula:
        assert isinstance(leaf, Atom)
        read = [variable for variable, _ in leaf.margin.terms if variable < FIRST_DATUM]
        read = [variable for variable in read if variable >= FIRST_OUTPUT] or read
        return replace(leaf, margin=leaf.margin.scaled(Fraction(1) / max(signature.scaling(v)[1] for v in read)))

    def converted(case: Case) -> Case:
        formulas = map_leaves([r.formula for r in case.requirements], scaled)
        requirements = (replace(r, formula=formula) for r, formula in zip(case.requirements, formulas, strict=True))
        return Case(case.region, tuple(requirements))

    return replace(prop, cases=tuple(map(converted, prop.cases)))


def _check_regions(prop: CompiledProperty, regions: Mapping[str, Array]) -> None:
    lower, upper = regions["lower"], regions["upper"]
    is_fine = (np.isfinite(lower) & np.isfinite(upper) & (lower <= upper)).all(axis=1)
    missing = np.setdiff1d(np.arange(prop.member_count), regions["box_member"][is_fine])
    for member in [0, *missing[:1].tolist(), *regions["box_member"][~is_fine][:1].tolist()]:
        if error := emptiness(plain := prop.member(member)) or unboundedness(plain):
            raise error
    if not is_fine.all():
        hint = "bound every input in an assumption of its own, outside any `or` that reads data"
        raise PropcError(f"`{prop.name}` has no finite box to train on", prop.span, hint)


def _check_capture(target: Target) -> None:
    """Compare the net with the user's own model, at a few points of the region."""
    random, (dtype, device) = np.random.default_rng(0), target.placement
    boxes = random.integers(len(target.lower), size=4)
    points = random.uniform(target.lower[boxes], target.upper[boxes]).astype(target.system.dtype)
    with torch.no_grad():
        weights = net.product_weights(target.run_weights((dtype, device)))
        found = evaluate(target.graph.nodes, weights, torch.tensor(points, dtype=dtype, device=device)).cpu().numpy()
    expected = np.array([target.system.run(point) for point in points])
    is_coarse = any(isinstance(model, TorchModel) and model.like.element_size() < 4 for model in target.system.models)
    allowed = (0.1 if is_coarse else 0.01 if device.type != "cpu" else 1e-3) * (np.abs(expected).max() + 1e-2)
    if (np.abs(found - expected) > allowed).any():
        origin, gap = target.system.models[0].origin, np.abs(found - expected).max()
        raise PropcError(f"the import of {origin} differs from the original by {gap:.3g}, so it is not used")
