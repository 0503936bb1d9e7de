"""The compiled spec as versioned JSON, which every artifact carries so that it loads without its source."""

import json
from typing import Any

import numpy as np

from propc.compiler.circuit import number_nodes
from propc.compiler.compiled import CompiledProperty, CompiledSpec, Requirement
from propc.compiler.passes import Simplifier
from propc.compiler.regions import Box
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError
from propc.speclang.formula import And, Atom, Formula, Or, reads_outputs
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Rationals, format_number, parse_number
from propc.speclang.spec import Signature, Tensor

FORMAT_VERSION = 1


def dump_spec(spec: CompiledSpec) -> str:
    formulas = [
        formula
        for prop in spec.properties
        for formula in (prop.condition, *(requirement.formula for requirement in prop.requirements))
    ]
    atoms, gates = number_nodes(formulas)
    roots = iter(gates.roots)
    document = {
        "version": FORMAT_VERSION,
        "arithmetic": spec.arithmetic,
        "inputs": [_dump_tensor(tensor) for tensor in spec.signature.inputs],
        "outputs": [_dump_tensor(tensor) for tensor in spec.signature.outputs],
        "rows": [_dump_row(atom) for atom in atoms],
        "gates": [["or" if is_or else "and", *nodes] for is_or, nodes in zip(gates.is_or, gates.children, strict=True)],
        "properties": [
            {
                "name": prop.name,
                "description": prop.description,
                "boxes": [_dump_box(box) for box in prop.boxes],
                "condition": next(roots),
                "requirements": [next(roots) for _ in prop.requirements],
            }
            for prop in spec.properties
        ],
    }
    return json.dumps(document, separators=(",", ":"))


def _dump_tensor(tensor: Tensor) -> dict[str, Any]:
    scaling = {"mean": list(map(format_number, tensor.mean)), "std": list(map(format_number, tensor.std))}
    return {"name": tensor.name, "shape": tensor.shape, "labels": tensor.labels, "unit": tensor.unit} | scaling


def _dump_row(atom: Atom) -> dict[str, Any]:
    row: dict[str, Any] = {"x": {}, "y": {}, "offset": format_number(atom.margin.constant), "strict": atom.strict}
    for variable, coefficient in atom.margin.terms:
        row["x" if variable < FIRST_OUTPUT else "y"][variable % FIRST_OUTPUT] = format_number(coefficient)
    return row


def _dump_box(box: Box) -> dict[str, Any]:
    return {
        "lower": box.lower.text.tolist(),
        "upper": box.upper.text.tolist(),
        "lower_open": np.flatnonzero(box.lower_open).tolist(),
        "upper_open": np.flatnonzero(box.upper_open).tolist(),
    }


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


def _load(document: dict[str, Any]) -> CompiledSpec:
    signature = Signature(*(tuple(map(_load_tensor, document[side])) for side in ("inputs", "outputs")))
    _require(signature.inputs and signature.outputs and document["properties"], "signature")
    _require(document["arithmetic"] in (None, "real"), "arithmetic")
    numbered: dict[int, Formula] = dict(enumerate(_load_row(row, signature) for row in document["rows"]))
    for kind, *terms in document["gates"]:
        junction: type[And | Or] = {"and": And, "or": Or}[kind]
        numbered[len(numbered)] = junction(tuple(numbered[term] for term in terms))
    simplify = Simplifier()
    properties = []
    for prop in document["properties"]:
        boxes = tuple(_load_box(box, signature.input_size) for box in prop["boxes"])
        condition = simplify(numbered[prop["condition"]])
        requirements = tuple(Requirement(simplify(numbered[root])) for root in prop["requirements"])
        _require(requirements and not reads_outputs(condition), "property")
        properties.append(CompiledProperty(str(prop["name"]), str(prop["description"]), boxes, condition, requirements))
    return CompiledSpec(signature, tuple(properties), document["arithmetic"])


def _load_tensor(entry: dict[str, Any]) -> Tensor:
    mean, std = (tuple(map(parse_number, entry[key])) for key in ("mean", "std"))
    unit = entry["unit"] and str(entry["unit"])
    _require(all(type(size) is int and size > 0 for size in entry["shape"]), "shape")
    tensor = Tensor(str(entry["name"]), tuple(entry["shape"]), tuple(map(str, entry["labels"])), unit, mean, std)
    _require(tensor.size <= MAX_TENSOR_SIZE and len(tensor.labels) in (0, tensor.size), "shape")
    _require({len(mean), len(std)} <= {1, tensor.size} and min(std) > 0, "normalisation")
    return tensor


def _load_row(row: dict[str, Any], signature: Signature) -> Atom:
    parts = [Affine((), parse_number(row["offset"]))]
    for side, first, size in (("x", 0, signature.input_size), ("y", FIRST_OUTPUT, signature.output_size)):
        _require(all(0 <= int(index) < size for index in row[side]), "row")
        parts.append(Affine(tuple((first + int(index), parse_number(text)) for index, text in row[side].items())))
    _require(type(row["strict"]) is bool, "row")
    return Atom(Affine.total(parts), row["strict"])


def _load_box(entry: dict[str, Any], size: int) -> Box:
    lower, upper = Rationals.from_text(entry["lower"]), Rationals.from_text(entry["upper"])
    for end, missing in ((lower, "-inf"), (upper, "inf")):
        _require(len(end) == size and (np.isfinite(end.nearest) | (end.text == missing)).all(), "box")
    lower_open, upper_open = (np.isin(np.arange(size), entry[key]) for key in ("lower_open", "upper_open"))
    box = Box(lower, upper, lower_open, upper_open)
    _require(not box.empty_inputs().any(), "box")
    return box
