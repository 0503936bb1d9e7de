"""Loading, exporting, certifying and checking specs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from propc.compiler.carrying import files_with_weights
from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledSpec, compile_spec
from propc.compiler.equivalence import check_margins
from propc.compiler.lint import Finding, lint
from propc.compiler.matrices import load_npz, spec_matrices
from propc.properties import Compilable
from propc.runtime.clock import DEFAULT_TIMEOUT, Deadline
from propc.speclang.arguments import NAMES, PATH, checks_arguments, either, instance_of
from propc.speclang.collector import collector_paused
from propc.speclang.errors import PropcError
from propc.speclang.files import (
    InputFile,
    StrPath,
    format_suffix,
    protecting,
    read_bytes,
    read_source,
    write_atomically,
)
from propc.speclang.numbers import Array
from propc.speclang.printer import format_formula
from propc.speclang.prop import parse_prop
from propc.speclang.spec import ARITHMETICS, Arithmetic, Spec
from propc.speclang.vnnlib import parse_vnnlib
from propc.speclang.vnnlib_cases import OutputSemantics

if TYPE_CHECKING:
    from propc.checking import CheckReport
    from propc.compiler.system import ModelSources
    from propc.compiler.torch_head import MarginHead
    from propc.report import Report
    from propc.runtime.search.options import Options
    from propc.runtime.verdicts.outcomes import Progress
    from propc.runtime.workers import Pool

ANY_SPEC = either(instance_of("a spec", Compilable), PATH)


class Specification(Compilable):
    """A compiled spec, as `propc.load` returns it."""

    def __init__(self, compiled: CompiledSpec, path: StrPath, source: Spec | None) -> None:
        self.compiled, self.path, self.source = compiled, path, source
        self.arithmetic = compiled.arithmetic

    def __repr__(self) -> str:
        return f"<propc spec {self.path}: {', '.join(self.properties[:5])}{', ...' if self.properties[5:] else ''}>"

    def compiled_for(self, model: ModelSources, input_shape: Sequence[int] | None = None) -> CompiledSpec:
        return self.compiled

    @property
    def properties(self) -> list[str]:
        return [prop.name for prop in self.compiled.properties]

    @checks_arguments()
    def requirements(self, member: int = 0) -> list[tuple[str, str]]:
        """The property and the text of each margin, in order. A family's are those of `member`."""
        names = []
        for prop in self.compiled.properties:
            if prop.family and not -prop.member_count <= member < prop.member_count:
                raise PropcError(f"`{prop.name}` has {prop.member_count} members, and so no member {member}")
            texts = [format_formula(r.formula, prop.signature) for r in prop.member(member).cases[0].requirements]
            names += [(prop.name, texts[min(place, len(texts) - 1)]) for place in range(prop.width)]
        return names

    @cached_property
    def _circuit(self) -> Circuit:
        return Circuit.of(self.compiled)

    @collector_paused()
    def matrices(self) -> dict[str, Array]:
        """The arrays of an `.npz` export."""
        return spec_matrices(self.compiled, self._circuit)

    @checks_arguments()
    @collector_paused()
    def head(self, *, relu: bool = False) -> MarginHead:
        """A `torch.nn.Module` from the model's outputs to margins, compared with the spec's own evaluation."""
        from propc.compiler.torch_head import MarginHead

        head = MarginHead(self._circuit, relu=relu)
        check_margins(self.compiled, self._circuit, "the torch head", head.margins)
        return head

    @checks_arguments()
    @collector_paused()
    def save(
        self,
        path: StrPath,
        model: ModelSources | None = None,
        *,
        vnnlib_version: int | None = None,
        check_torch: bool = True,
    ) -> list[str]:
        """Write `.onnx`, `.npz` or `.vnnlib`, and return the files written. `model` is fused into an `.onnx`."""
        from propc.compiler.artifacts import render

        if vnnlib_version not in (None, 1, 2):
            raise PropcError(f"the VNN-LIB version must be 1 or 2, not {vnnlib_version!r}")
        if format_suffix(path) == ".vnnlib" and self.source:
            vnnlib_version = vnnlib_version or self.source.vnnlib_version
        with protecting([*self.files, *files_with_weights(model)]):
            files = render(self.compiled, path, model, vnnlib_version)
            if check_torch and format_suffix(path) != ".vnnlib":
                self.head()
            write_atomically(files)
        return list(map(str, files))

    @collector_paused()
    def lint(self, model: ModelSources | None = None) -> list[Finding]:
        findings = list(lint(self.compiled, self.source))
        if model is not None:
            from propc.compiler.net import NoRule
            from propc.compiler.system import Models

            try:
                models = Models(self.compiled, model)
                models.require_types(self.compiled)
                for prop in self.compiled.properties:
                    _ = models.system(prop.signature).net
            except NoRule as refusal:
                hint = "it can be attacked but not certified; docs/networks.md lists the operators"
                findings.append(Finding("warning", PropcError(refusal.message, hint=hint)))
            except PropcError as error:
                findings.append(Finding("error", error))
        return findings

    @checks_arguments()
    def bounds(
        self, model: ModelSources, method: str = "CROWN", input_shape: Sequence[int] | None = None
    ) -> dict[str, Array]:
        """For each property or member, floating-point lower bounds on its margins, without splitting."""
        from propc.compiler.system import Models
        from propc.runtime.bounds.propagation import method_named
        from propc.runtime.training.certification import member_margins

        return member_margins(self.compiled, Models(self.compiled, model, input_shape), method_named(method))


@checks_arguments(properties=NAMES)
def load(
    path: StrPath,
    *,
    defines: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    properties: str | Iterable[str] | None = None,
    output_semantics: OutputSemantics = "unsafe",
    arithmetic: Arithmetic | None = None,
) -> Specification:
    """Compile a `.prop` or `.vnnlib` file, or open an `.onnx` or `.npz` that propc wrote."""
    return read_spec(path, defines, data, properties, output_semantics, arithmetic)


@collector_paused()
def read_spec(
    path: StrPath,
    defines: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    properties: str | Iterable[str] | None = None,
    output_semantics: OutputSemantics = "unsafe",
    arithmetic: Arithmetic | None = None,
    *,
    needs_property: bool = True,
) -> Specification:
    """As `load`. Where only the input range is wanted, a spec needs no property."""
    suffix, source = format_suffix(path), None
    if suffix != ".prop" and (defines or data):
        raise PropcError(f"{path} is not a `.prop` file, so it has no parameters or data to set")
    if suffix != ".vnnlib" and output_semantics != "unsafe":
        raise PropcError(f"{path} is not a VNN-LIB file, so output semantics do not apply")
    if arithmetic not in (None, *ARITHMETICS):
        raise PropcError(f"there is no arithmetic `{arithmetic}`", hint=f"choose from {', '.join(ARITHMETICS)}")
    with protecting() as files:
        if suffix == ".onnx":
            from propc.compiler.artifacts import load_onnx_spec

            compiled = load_onnx_spec(path)
        elif suffix == ".npz":
            compiled = load_npz(read_bytes(path), str(path))
        elif suffix in (".prop", ".vnnlib"):
            texts = {name: str(v.tolist() if isinstance(v, np.ndarray) else v) for name, v in (defines or {}).items()}
            text = read_source(path)
            if suffix == ".prop":
                source = parse_prop(text, texts, data, needs_property=needs_property)
            else:
                source = parse_vnnlib(text, output_semantics)
            compiled = compile_spec(source := source.with_arithmetic(arithmetic))
        else:
            raise PropcError(f"cannot tell the format of {path}", hint="a spec ends in .prop, .vnnlib, .onnx or .npz")
    compiled = replace(compiled, arithmetic=arithmetic or compiled.arithmetic)
    names = [properties] if isinstance(properties, str) else properties
    spec = Specification(compiled if names is None else compiled.select(names), path, source)
    spec.files = frozenset(files)
    return spec


@checks_arguments(spec=ANY_SPEC)
def certify(
    spec: Compilable | StrPath,
    model: ModelSources,
    *,
    timeout: float | None = DEFAULT_TIMEOUT,
    attack: bool = True,
    progress: bool = False,
    input_shape: Sequence[int] | None = None,
    device: str = "cpu",
    solver: str | None = None,
    solver_files: StrPath | None = None,
    jobs: int = 1,
    cluster: str | None = None,
) -> Report:
    """Prove each requirement or find a counterexample. `model` is ONNX or a torch module, or those by name."""
    from propc.runtime.search.options import Options

    options = Options(attack, False, str(device), solver, solver_files, jobs, cluster)
    if not isinstance(spec, Compilable):
        with protecting(files_with_weights(spec)):
            return run_search(partial(load, spec), model, Deadline(timeout), options, progress, input_shape)
    deadline, compiled = Deadline(timeout), spec.compiled_for(model, input_shape)
    opened = spec if isinstance(spec, Specification) else Specification(compiled, "", None)
    with protecting(spec.files):
        return run_search(lambda: opened, model, deadline, options, progress, input_shape or spec.input_shape)


@checks_arguments(spec=ANY_SPEC)
def check(
    certificate: StrPath, spec: Compilable | StrPath, model: ModelSources, *, input_shape: Sequence[int] | None = None
) -> CheckReport:
    """Redo the proofs in a certificate, from the spec and the model alone."""
    from propc.checking import check_proofs
    from propc.compiler.system import Models
    from propc.runtime.checker.certificate import parse_certificate

    proofs = parse_certificate(read_bytes(certificate), str(certificate))
    spec = spec if isinstance(spec, Compilable) else load(spec)
    compiled = spec.compiled_for(model, input_shape)
    return check_proofs(proofs, compiled, Models(compiled, model, input_shape or spec.input_shape))


def run_search(
    open_spec: Callable[[], Specification],
    model: ModelSources,
    deadline: Deadline,
    options: Options,
    show_progress: bool,
    input_shape: Sequence[int] | None = None,
    watch: Callable[[Sequence[Progress]], None] = lambda _: None,
) -> Report:
    """Reading the spec and the model counts against the deadline too. `watch` is shown the progress now and then."""
    from propc.compiler.system import Models
    from propc.progress import search_bar
    from propc.report import Report
    from propc.runtime.outside.handover import decide_and_hand_over
    from propc.runtime.verdicts.judge import Judge

    entries: list[Progress] = []
    opened: list[Specification] = []

    def job() -> None:
        opened.append(open_spec())
        models = Models(opened[0].compiled, model, input_shape)
        judge = Judge(opened[0].compiled, models, options.is_query)
        entries.extend(judge.entries)
        decide_and_hand_over(judge, deadline, options, pool)

    with (
        protecting(_files(model, options)) as inputs,
        _pool(options) as pool,
        search_bar(entries, show_progress) as tick,
    ):
        deadline.run(job, tick, partial(watch, entries))
    return Report.of(entries, deadline.elapsed, opened[0].source if opened else None, frozenset(inputs))


def _pool(options: Options) -> AbstractContextManager[Pool | None]:
    if options.jobs == 1 and options.cluster is None:
        return nullcontext()
    from propc.runtime.workers import open_pool

    return open_pool(options.jobs, options.cluster)


def _files(model: ModelSources, options: Options) -> list[InputFile]:
    """The models, a cluster's scheduler file, and any script or settings in the solver's command."""
    from propc.runtime.outside.solvers import parse_solver

    solver_words = () if options.solver is None else parse_solver(options.solver).words
    option_values = [word.partition("=")[2] for word in solver_words]
    others = [InputFile.at(word) for word in (options.cluster, *solver_words, *option_values) if word]
    return [*files_with_weights(model), *others]
