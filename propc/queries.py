"""Answers in the words of VNN-LIB solvers."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from propc.api import Specification, load, run_search
from propc.compiler.carrying import files_with_weights
from propc.compiler.onnx_io import read_onnx
from propc.report import Report
from propc.runtime.clock import Deadline
from propc.runtime.search.options import Options
from propc.speclang.errors import PropcError, plain
from propc.speclang.files import StrPath, check_writable, make_folder, protecting, write_atomically
from propc.speclang.numbers import Array, format_number
from propc.suites.instances import Instance

ANSWERS = {"certified": "unsat", "violated": "sat", "unknown": "unknown", "timeout": "timeout"}


def solver_notes(report: Report) -> Iterator[str]:
    if empty := [prop.name for prop in report.properties if prop.is_empty]:
        yield f"warning: the input region of `{empty[0]}` is empty, so nothing in it is unsafe"
    if report.certified:
        yield from (f"note: the proof is checked, and {text}" for text in report.coverage)
        yield from (f"note: {plain(sentence)}" for sentence in report.scope)
    if report.outcome == "unknown":
        yield f"note: unknown, because {next(r.reason for r in report.requirements if r.reason)}"


def solver_output(report: Report, with_witness: bool = True) -> str:
    """The answer, and after `sat` the witness in the format of the query's version."""
    lines, witness = [ANSWERS[report.outcome].replace("timeout", "timed-out")], report.counterexample
    if witness is None or not with_witness:
        return lines[0]
    is_version_2 = report.source and report.source.vnnlib_version == 2
    spell = partial(np.format_float_positional, trim="0") if is_version_2 else repr  # 2.0 has no exponents.
    inputs, outputs = (
        [spell(value) for value in side.tolist()] for side in (witness.model_input, witness.model_output)
    )
    # The model was fed the float nearest to each of these, but only the exact value meets the query's assertions.
    for place, value in witness.pinned.items():
        if "/" not in (text := format_number(value)):
            inputs[place] = text
    tensors = _assignment(report, np.array(inputs), np.array(outputs))
    if not (report.source and is_version_2):
        pairs = (f"({name}_{k} {text})" for name, texts in tensors for k, text in enumerate(texts.tolist()))
        return "sat\n(" + "\n ".join(pairs) + ")"
    for name, texts in tensors:
        lines += [f"{name} {report.source.arithmetic} [{','.join(map(str, texts.shape))}]", *texts.ravel().tolist()]
    return "\n".join(lines)


def _assignment(report: Report, inputs: Array, outputs: Array) -> Iterator[tuple[str, Array]]:
    """A witness's flat values as the tensors that a 2.0 query declares, or else as X and Y."""
    witness = report.counterexample
    if not (witness and report.source and report.source.vnnlib_version == 2):
        yield from (("X", inputs), ("Y", outputs))
        return
    signature, sides = witness.signature, (iter(inputs), iter(outputs))
    for run in range(len(signature.runs)):
        for tensors, side in zip((signature.inputs, signature.outputs), sides, strict=True):
            for tensor in (tensor for tensor in tensors if tensor.run == run):
                yield tensor.name, np.array(list(islice(side, tensor.size))).reshape(tensor.shape)


def serialise_assignment(report: Report, folder: Path) -> None:
    """After `sat`, a TensorProto for each variable. ONNX has no `real`, so that is written as float64."""
    if (witness := report.counterexample) is None:
        return
    dtype = np.float32 if report.source and report.source.arithmetic == "float32" else np.float64
    inputs = witness.model_input.copy()
    inputs[list(witness.pinned)] = list(witness.pinned.values())
    files = {
        _assignment_file(folder, name): numpy_helper.from_array(values.astype(dtype), name).SerializeToString()
        for name, values in _assignment(report, inputs, witness.model_output)
    }
    make_folder(folder)
    with protecting(report.inputs):
        write_atomically(files)


def check_assignment_folder(spec: Specification, folder: Path) -> None:
    """Refuse before the search what `serialise_assignment` would after it."""
    names = ["X", "Y"]
    if spec.source and spec.source.vnnlib_version == 2:
        signature = spec.compiled.properties[0].signature
        names = [tensor.name for tensor in (*signature.inputs, *signature.outputs)]
    if os.path.isdir(folder):  # noqa: PTH112
        check_writable(_assignment_file(folder, name) for name in names)


def _assignment_file(folder: Path, variable: str) -> Path:
    return folder / f"{variable}.pb"


def decide_query(query: StrPath, networks: Mapping[str, StrPath], deadline: Deadline, attack: bool) -> Report:
    """For an instance of a competition's list."""
    models = dict(networks)

    def open_spec() -> Specification:
        spec = load(query)
        # Unlike the standard's command line, a list also names the file of each `equal-to` network.
        for run in spec.compiled.properties[0].signature.runs:
            both = run.name != run.model and run.name in models and run.model in models
            if both and run.name and read_onnx(models[run.name]) == read_onnx(models[run.model]):
                del models[run.name]
        return spec

    return run_search(open_spec, models, deadline, Options(attack, is_query=True), False)


def run_instance(onnx: str, vnnlib: str, result: Path, deadline: Deadline) -> Report:
    """Writes VNN-COMP's result file, which says `error` until there is an answer."""
    try:
        instance = Instance.within(Path(), onnx, vnnlib, None)
    except PropcError:
        with protecting(files_with_weights(vnnlib, *re.split("['\"]", onnx))):  # Whatever the list was meant to name.
            write_atomically({result: b"error\n"})
        raise
    with protecting(instance.files):
        write_atomically({result: b"error\n"})
        report = decide_query(instance.query, instance.models, deadline, attack=True)
        text = solver_output(report) if report.counterexample else ANSWERS[report.outcome]
        write_atomically({result: f"{text}\n".encode()})
    return report
