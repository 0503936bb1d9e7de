"""The compiled spec as versioned JSON, which every artifact carries so that it loads without its source."""

import base64
import hashlib
import json
from typing import Any

import numpy as np

from propc.compiler.boxes import Box
from propc.compiler.compiled import Case, CompiledProperty, CompiledSpec, Requirement
from propc.compiler.gates import Numbering
from propc.compiler.passes import Simplifier
from propc.compiler.regions import MovingBounds, Region
from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError
from propc.speclang.family import Family, Table
from propc.speclang.formula import And, Atom, Formula, Or, nodes
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Array, Rationals, format_number, parse_number
from propc.speclang.spec import ARITHMETICS, Run, Signature, Tensor

FORMAT_VERSION = 1
_SIDES = {"x": 0, "y": FIRST_OUTPUT, "data": FIRST_DATUM}

Json = dict[str, Any]


def dump_spec(spec: CompiledSpec) -> str:
    document = _document(spec)
    if any(run.is_vnnlib_network for prop in spec.properties for run in prop.signature.runs):
        document["vnnlib_networks"] = True
    return _compact(document)


def spec_hash(spec: CompiledSpec) -> str:
    """Checkpoints hold it, so it must never change for the same spec."""
    return hashlib.sha256(_compact(_document(spec)).encode()).hexdigest()


def _compact(document: Json) -> str:
    return json.dumps(document, separators=(",", ":"))


def _document(spec: CompiledSpec) -> Json:
    cases = [case for prop in spec.properties for case in prop.cases]
    regions = {region: place for place, region in enumerate(dict.fromkeys(case.region for case in cases))}
    signatures = {id(prop.signature): prop.signature for prop in spec.properties}
    formulas = [region.condition for region in regions] + [r.formula for case in cases for r in case.requirements]
    numbering = Numbering[tuple[Affine, bool]]()
    numbering.add(formulas, lambda atom: (atom.margin, atom.strict))
    gates = numbering.gates()
    node = dict(zip(formulas, gates.roots, strict=True))
    return {
        "version": FORMAT_VERSION,
        "arithmetic": spec.arithmetic,
        "models": spec.models,
        "signatures": [_dump_signature(signature) for signature in signatures.values()],
        "rows": [_dump_form(form) | {"strict": strict} for form, strict in numbering.leaves],
        "gates": [["or" if is_or else "and", *terms] for is_or, terms in zip(gates.is_or, gates.children, strict=True)],
        "regions": [_dump_region(region) | {"condition": node[region.condition]} for region in regions],
        "properties": [
            {
                "name": prop.name,
                "description": prop.description,
                "signature": list(signatures).index(id(prop.signature)),
                "cases": [
                    {"region": regions[case.region], "requirements": [node[r.formula] for r in case.requirements]}
                    for case in prop.cases
                ],
                "family": prop.family and _dump_family(prop.family),
            }
            for prop in spec.properties
        ],
    }


def _dump_signature(signature: Signature) -> Json:
    def dump(tensor: Tensor) -> Json:
        plain = {key: getattr(tensor, key) for key in ("name", "shape", "labels", "unit", "hidden", "run")}
        return plain | {"mean": list(map(format_number, tensor.mean)), "std": list(map(format_number, tensor.std))}

    sides = {"inputs": list(map(dump, signature.inputs)), "outputs": list(map(dump, signature.outputs))}
    runs = [{key: getattr(run, key) for key in ("name", "model", "isomorphic_to")} for run in signature.runs]
    return sides | {"runs": runs}


def _dump_form(form: Affine) -> Json:
    entry: Json = {"offset": format_number(form.constant)}
    for variable, coefficient in form.terms:
        side, index = divmod(variable, FIRST_OUTPUT)
        entry.setdefault(list(_SIDES)[side], {})[index] = format_number(coefficient)
    return entry


def _dump_region(region: Region) -> Json:
    boxes = [
        {"lower": box.lower.text.tolist(), "lower_open": np.flatnonzero(box.lower_open).tolist()}
        | {"upper": box.upper.text.tolist(), "upper_open": np.flatnonzero(box.upper_open).tolist()}
        for box in region.boxes
    ]
    moving = region.moving and {
        "inputs": region.moving.variables.tolist(),
        "is_upper": region.moving.is_upper.tolist(),
        "strict": region.moving.strict.tolist(),
        "limits": list(map(_dump_form, region.moving.limits)),
    }
    return {"boxes": boxes, "shared": None if region.shared is None else region.shared.tolist(), "moving": moving}


def _dump_family(family: Family) -> Json:
    def dump(block: Array) -> Json:
        if block.dtype == object:
            return {"type": "text", "values": " ".join(block.flat)}
        return {"type": block.dtype.str, "values": base64.b64encode(block.tobytes()).decode()}

    return {"cases": family.variant_of.tolist(), "data": list(map(dump, family.table.blocks))}


def load_spec(text: str, origin: str) -> CompiledSpec:
    try:
        document = json.loads(text)
        if document["version"] != FORMAT_VERSION:
            message = f"{origin} has format version {document['version']}, and this propc reads {FORMAT_VERSION}"
            raise PropcError(message, hint="upgrade propc, or compile the spec again")
        return _load(document)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        hint = "compile it again from its source"
        raise PropcError(f"the compiled spec in {origin} is damaged: {error!r}", hint=hint) from error


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"bad {what}")


def _load(document: Json) -> CompiledSpec:
    _require(document["arithmetic"] in (None, *ARITHMETICS) and document["properties"], "header")
    is_vnnlib = bool(document.get("vnnlib_networks"))
    signatures = dict(enumerate(_load_signature(entry, is_vnnlib) for entry in document["signatures"]))
    numbered: dict[int, Formula] = {}
    for row in document["rows"]:
        _require(type(row["strict"]) is bool, "row")
        numbered[len(numbered)] = Atom(_load_form(row), row["strict"])
    for kind, *terms in document["gates"]:
        _require(kind in ("and", "or"), "gate")
        numbered[len(numbered)] = (And if kind == "and" else Or)(tuple(numbered[term] for term in terms))
    simplify = Simplifier()
    regions = dict(enumerate(_load_region(r, simplify(numbered[r["condition"]])) for r in document["regions"]))
    properties = []
    for entry in document["properties"]:
        cases = tuple(
            Case(regions[case["region"]], tuple(Requirement(simplify(numbered[n])) for n in case["requirements"]))
            for case in entry["cases"]
        )
        family = entry["family"] and _load_family(entry["family"], len(cases))
        signature = signatures[entry["signature"]]
        properties.append(CompiledProperty(str(entry["name"]), signature, cases, family, str(entry["description"])))
        _validate(properties[-1])
    return CompiledSpec(tuple(properties), document["arithmetic"], tuple(map(str, document["models"])))


def _validate(prop: CompiledProperty) -> None:
    """Every index must be within the property's own inputs, outputs and data."""
    inputs, columns = prop.signature.input_size, len(prop.family.table.columns) if prop.family else 0

    def within(forms: Any, *sizes: int) -> bool:
        return all(v % FIRST_OUTPUT < sizes[v // FIRST_OUTPUT] for form in forms for v, _ in form.terms)

    def rows(formulas: list[Formula]) -> list[Affine]:
        return [node.margin for node in nodes(formulas) if isinstance(node, Atom)]

    _require(prop.family or len(prop.cases) == 1, "cases")
    for case in prop.cases:
        formulas = [requirement.formula for requirement in case.requirements]
        _require(formulas and within(rows(formulas), inputs, prop.signature.output_size, columns), "requirement")
    for region in {case.region for case in prop.cases}:
        _require(within(rows([region.condition]), inputs, 0, columns), "condition")
        _require(all(len(box.lower) == inputs for box in region.boxes), "box")
        if region.shared is not None:
            _require(region.shared.shape == (inputs,) and region.shared.min() >= 0, "shared inputs")
            _require((region.shared[region.shared] == region.shared).all(), "shared inputs")
        if region.moving:
            _require(prop.family and within(region.moving.limits, 0, 0, columns), "bounds")
            _require(0 <= region.moving.variables.min() <= region.moving.variables.max() < inputs, "bounds")


def _load_signature(entry: Json, is_vnnlib: bool) -> Signature:
    runs = tuple(
        Run(str(run["name"]), str(run["model"]), _text(run["isomorphic_to"]), is_vnnlib) for run in entry["runs"]
    )
    inputs, outputs = (tuple(map(_load_tensor, entry[side])) for side in ("inputs", "outputs"))
    for side in (inputs, outputs):
        order = [tensor.run for tensor in side]
        _require(runs and order == sorted(order) and set(order) == set(range(len(runs))), "runs")
        _require(sum(tensor.size for tensor in side) <= MAX_TENSOR_SIZE, "shape")
    return Signature(inputs, outputs, runs)


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _load_tensor(entry: Json) -> Tensor:
    mean, std = (tuple(map(parse_number, entry[key])) for key in ("mean", "std"))
    _require(all(type(size) is int and size > 0 for size in entry["shape"]), "shape")
    name, shape, labels = str(entry["name"]), tuple(entry["shape"]), tuple(map(str, entry["labels"]))
    tensor = Tensor(name, shape, labels, _text(entry["unit"]), mean, std, _text(entry["hidden"]), int(entry["run"]))
    _require(len(labels) in (0, tensor.size) and {len(mean), len(std)} <= {1, tensor.size} and min(std) > 0, "tensor")
    return tensor


def _load_form(entry: Json) -> Affine:
    parts = [Affine((), parse_number(entry["offset"]))]
    for side, first in _SIDES.items():
        terms = entry.get(side, {})
        _require(all(0 <= int(index) < FIRST_OUTPUT for index in terms), "row")
        parts.append(Affine(tuple((first + int(index), parse_number(text)) for index, text in terms.items())))
    return Affine.total(parts)


def _load_region(entry: Json, condition: Formula) -> Region:
    moving = entry["moving"] and MovingBounds(
        np.array(entry["moving"]["inputs"], np.int64),
        np.array(entry["moving"]["is_upper"], np.bool_),
        np.array(entry["moving"]["strict"], np.bool_),
        tuple(map(_load_form, entry["moving"]["limits"])),
    )
    if moving:
        _require(
            {moving.variables.shape, moving.is_upper.shape, moving.strict.shape} == {(len(moving.limits),)}, "bounds"
        )
    shared = None if entry["shared"] is None else np.array(entry["shared"], np.int64)
    return Region(tuple(map(_load_box, entry["boxes"])), condition, shared, moving or None)


def _load_box(entry: Json) -> Box:
    ends, is_open = [], []
    for side, missing in (("lower", "-inf"), ("upper", "inf")):
        _require(set(map(type, entry[side])) == {str} and len(entry[side]) == len(entry["lower"]), "box")
        ends.append(end := Rationals.from_text(entry[side]))
        _require((np.isfinite(end.nearest) | (end.text == missing)).all(), "box")
        is_open.append(np.zeros(len(end), np.bool_))
        is_open[-1][entry[f"{side}_open"]] = True
    box = Box(ends[0], ends[1], is_open[0], is_open[1])
    _require(not box.empty_inputs().any(), "box")
    return box


def _load_family(entry: Json, cases: int) -> Family:
    variant_of = np.array(entry["cases"], np.int64)
    _require(variant_of.ndim == 1 and 0 <= variant_of.min() <= variant_of.max() < cases and entry["data"], "family")
    blocks = []
    for block in entry["data"]:
        if block["type"] == "text":
            values = np.array(block["values"].split(), object)
            nearest = Rationals.from_text(values.tolist()).nearest
        else:
            _require(np.dtype(block["type"]).kind in "iuf", "data")
            values = nearest = np.frombuffer(base64.b64decode(block["values"], validate=True), block["type"])
        _require(np.isfinite(nearest).all(), "data")
        blocks.append(values.reshape(len(variant_of), len(values) // len(variant_of)))
    return Family(Table(tuple(blocks)), variant_of)
