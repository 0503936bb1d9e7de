"""Prints a spec that came from a VNN-LIB query as a `.prop` file."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from propc.speclang.formula import Formula
from propc.speclang.printer import Printer
from propc.speclang.prop_syntax import reserved_words
from propc.speclang.spec import Run, Signature, Spec, Tensor, check_exportable


def format_spec(spec: Spec) -> str:
    """`spec` must be simplified."""
    check_exportable(spec.arithmetic, spec.replay)
    signature = _with_prop_names(spec.properties[0].signature)
    lines = [f"arithmetic {spec.arithmetic}", "", *_declarations(signature)]
    runs = ", ".join(f"{run.name} of {run.model}" for run in signature.runs if run.name)
    for prop in spec.properties:
        rows = prop.family.table.blocks[0].tolist() if prop.family else []
        printer = Printer(signature, spec.spellings, data=Tensor("row", (len(rows[0]) if rows else 0,)))
        table = " for row in [\n" + "".join(f"    [{', '.join(row)}],\n" for row in rows) + "]" if rows else ""
        lines += ["", f"property {prop.name}{table} {{", *([f"    runs {runs}"] if runs else [])]
        lines += _statements(printer, "assume", [variant.assumption for variant in prop.variants])
        lines += _statements(printer, "require", [v.requirement for v in prop.variants]) or ["    require true"]
        lines.append("}")
    return "\n".join(lines) + "\n"


def _statements(printer: Printer, keyword: str, formulas: list[Formula]) -> list[str]:
    """In a family from a query, a row starts with the number of its variant."""
    if len(set(formulas)) == 1:
        return printer.statements(keyword, formulas[0])
    return [f"    {keyword} row[0] == {k} implies {printer.text(formula)}" for k, formula in enumerate(formulas)]


def _with_prop_names(signature: Signature) -> Signature:
    """Names that `.prop` accepts, and one set of tensor names for all runs of a model."""
    taken = reserved_words() | {"pi", "row"}

    @cache
    def legal(name: str, kind: str) -> str:
        name = re.sub(r"\W", "_", name)
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    known: dict[tuple[str, object], str] = {}

    def renamed(tensors: tuple[Tensor, ...]) -> Iterator[Tensor]:
        places = Counter[int]()
        for tensor in tensors:
            places[tensor.run] += not tensor.hidden
            place = tensor.hidden or (tensors is signature.inputs, places[tensor.run])
            name = known.setdefault((signature.runs[tensor.run].model, place), legal(tensor.name, "tensor"))
            yield replace(tensor, name=name)

    runs = tuple(
        Run(
            run.name and legal(run.name, "network"),
            legal(run.model, "network"),
            run.isomorphic_to and legal(run.isomorphic_to, "network"),
        )
        for run in signature.runs
    )
    return Signature(tuple(renamed(signature.inputs)), tuple(renamed(signature.outputs)), runs)


def _declarations(signature: Signature) -> Iterator[str]:
    for model in dict.fromkeys(run.model for run in signature.runs):
        lines: dict[str, None] = {}
        for keyword, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
            for tensor in (tensor for tensor in tensors if signature.runs[tensor.run].model == model):
                text = f"{tensor.name}{list(tensor.shape) or ''}"
                inner = tensor.hidden and tensor.hidden.replace("\\", "\\\\")
                lines[f'hidden {text} "{inner}"' if inner else f"{keyword} {text}"] = None
        if len(signature.runs) == 1:
            yield from lines
        else:
            original = next(run.isomorphic_to for run in signature.runs if run.model == model)
            yield f"model {model}{f' isomorphic to {original}' if original else ''} {{"
            yield from (f"    {line}" for line in lines)
            yield "}"
