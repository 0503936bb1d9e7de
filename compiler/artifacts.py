"""Writes a compiled spec in each format, checked first, and reads those files back."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledSpec
from propc.compiler.equivalence import check_margins
from propc.compiler.matrices import dump_npz, matrix_margins, spec_matrices
from propc.compiler.onnx_head import SPEC_KEY, build_head, head_margins
from propc.compiler.onnx_io import read_onnx
from propc.compiler.readback import prove_head
from propc.compiler.storage import load_spec
from propc.compiler.vnnlib_export import format_query
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, format_suffix
from propc.speclang.limits import MAX_QUERY_TERMS
from propc.speclang.spec import check_exportable

if TYPE_CHECKING:  # A head alone does not wait for the importer of models to load.
    from propc.compiler.system import Models, ModelSources


def checked_head(spec: CompiledSpec, circuit: Circuit) -> onnx.ModelProto:
    head, name = build_head(spec, circuit), "the ONNX head"
    prove_head(head, circuit, name)
    check_margins(spec, circuit, name, partial(head_margins, head, name))
    return head


def render(spec: CompiledSpec, path: StrPath, model: ModelSources | None, version: int | None) -> dict[Path, bytes]:
    """The files that an export to `path` consists of."""
    suffix, target = format_suffix(path), Path(path)
    if suffix not in (".onnx", ".npz", ".vnnlib"):
        raise PropcError(f"cannot tell the format of {path}", hint="end its name with .onnx, .npz or .vnnlib")
    check_exportable(spec.arithmetic, spec.replay)
    if model is not None:
        from propc.compiler.system import Models

        models = Models(spec, model)
        if suffix == ".onnx":
            return _render_fused(spec, target, models, version)
        if not all(models.system(prop.signature).is_in_model_order for prop in spec.properties):
            message = f"{path} would number the inputs and outputs in the spec's order, which is not the model's"
            raise PropcError(message, hint="declare them in the model's order")
    if suffix == ".vnnlib":
        if sum(2 * prop.member_count * prop.signature.input_size for prop in spec.properties) > MAX_QUERY_TERMS:
            raise PropcError("the regions are too large for one query", hint="compile fewer members, or to `.npz`")
        return {target: format_query(list(spec.members()), version, spec.arithmetic).encode()}
    circuit = Circuit.of(spec)
    if suffix == ".onnx":
        return {target: checked_head(spec, circuit).SerializeToString()}
    arrays = spec_matrices(spec, circuit)
    check_margins(spec, circuit, "the spec matrix", partial(matrix_margins, arrays))
    return {target: dump_npz(spec, arrays)}


def _render_fused(spec: CompiledSpec, target: Path, models: Models, version: int | None) -> dict[Path, bytes]:
    from propc.compiler.fused import fuse

    fused = fuse(spec, models)
    _prove(fused.graph, fused.circuit, "the fused graph")
    files = {target: fused.graph.SerializeToString()}
    stem = target.name[: target.name.lower().rindex(".onnx")]
    for query in fused.queries:
        name = re.sub(r"[^\w-]+", "_", query.name.removesuffix("]"))
        path = target.with_name(f"{stem}.{name}.vnnlib")
        if path in files:
            raise PropcError(f"two properties would both write {path}")
        files[path] = format_query([query], version, "real").encode()
    return files


def load_onnx_spec(path: StrPath) -> CompiledSpec:
    model = read_onnx(path)
    for entry in model.metadata_props:
        if entry.key == SPEC_KEY:
            spec = load_spec(entry.value, str(path))
            _prove(model, Circuit.of(spec), str(path))
            return spec
    hint = "the network goes after `--model`; a spec comes from `propc compile`"
    raise PropcError(f"{path} is an ONNX graph, but not a compiled spec", hint=hint)


def _prove(model: onnx.ModelProto, circuit: Circuit, origin: str) -> None:
    from propc.compiler.fused import CUT_KEY, network_digest

    starts = ["x", "y"]
    for entry in model.metadata_props:
        if entry.key == CUT_KEY:
            try:
                cut = json.loads(entry.value)
                starts = [str(cut["x"]), str(cut["y"])]
                is_intact = cut["sha256"] == network_digest(model.graph, starts)
            except KeyError, RecursionError, TypeError, ValueError:
                is_intact = False
            if not is_intact:
                raise PropcError(f"the network in {origin} was changed after propc wrote it", hint="compile it again")
    prove_head(model, circuit, origin, *starts)
