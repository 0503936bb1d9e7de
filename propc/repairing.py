"""`propc.repair`: training and proof in turn, until the file that is written has a checked proof."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tqdm import tqdm

from propc.api import ANY_SPEC, Specification, read_spec, run_search
from propc.compiler.binding import Shape, element_order
from propc.compiler.carrying import files_with_weights
from propc.compiler.compiled import CompiledProperty
from propc.compiler.evaluation import Evaluator
from propc.compiler.model import Model
from propc.compiler.onnx_io import read_onnx
from propc.compiler.system import Models
from propc.progress import bar
from propc.properties import Compilable
from propc.repair_report import RepairReport
from propc.report import Report
from propc.runtime.clock import DEFAULT_TIMEOUT, Deadline
from propc.runtime.repair.behaviour import DECISIONS, Behaviour, Decision
from propc.runtime.repair.sampling import compare, domain_boxes, products, region_boxes, sample
from propc.runtime.repair.trainer import Trainer
from propc.runtime.repair.weights import trainable, with_weights
from propc.runtime.search.options import Options
from propc.runtime.verdicts.outcomes import Progress
from propc.speclang.arguments import checks_arguments, either, several
from propc.speclang.datasets import load_array
from propc.speclang.errors import PropcError
from propc.speclang.files import InputFile, StrPath, check_writable, protecting, write_atomically
from propc.speclang.numbers import Array

_FIRST_PROOF_SECONDS, _PROOF_GROWTH = 4.0, 1.7
_BATCH_PRODUCTS, _POOL_PRODUCTS, _POOL_VALUES = 10**8, 2 * 10**10, 1 << 24

AnySpec = Compilable | StrPath
Watch = Callable[[Sequence[Progress]], None]


@checks_arguments(specs=either(ANY_SPEC, several("a list of them", ANY_SPEC)), domain=ANY_SPEC)
def repair(
    specs: AnySpec | Iterable[AnySpec],
    model: StrPath | onnx.ModelProto,
    output: StrPath,
    *,
    domain: AnySpec | None = None,
    samples: Any = None,
    decision: Decision = "none",
    timeout: float | None = DEFAULT_TIMEOUT,
    progress: bool = False,
) -> RepairReport:
    """Write to `output` a network with the graph of `model` that provably meets `specs`, and otherwise acts like it."""
    return run_repair(
        specs, model, Path(output), Deadline(timeout), lambda _: None, domain, samples, decision, progress
    )


def run_repair(
    specs: AnySpec | Iterable[AnySpec],
    model: StrPath | onnx.ModelProto,
    output: Path,
    deadline: Deadline,
    watch: Watch,
    domain: AnySpec | None,
    samples: Any,
    decision: Decision,
    progress: bool,
) -> RepairReport:
    """`watch` is called now and then, with the progress of the search if one is running."""
    if decision not in DECISIONS:
        raise PropcError(f"there is no decision `{decision}`", hint=f"choose from {', '.join(DECISIONS)}")
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise PropcError("repair takes an ONNX file or graph", hint="train a torch module with `spec.loss`")
    proto, origin = (model, "the model") if isinstance(model, onnx.ModelProto) else (read_onnx(model), str(model))
    listed = [specs] if isinstance(specs, Compilable | str | os.PathLike) else list(specs)
    opened = [_opened(spec, proto) for spec in listed]
    ranges = None if domain is None else _opened(domain, proto, needs_property=False)
    _check_specs(opened)
    models = [Models(spec.compiled, proto) for spec in opened]
    original = Model(proto, origin, input_shapes=_input_shapes(opened, models))
    inputs = frozenset(files_with_weights(model, samples)).union(*(spec.files for spec in (*opened, ranges) if spec))
    with protecting(inputs):
        check_writable([output])
    kept, tested, source = _samples(original, [ranges] if ranges else opened, samples)
    for prop in ranges.compiled.properties if ranges else ():
        places = element_order("input", prop.signature.of_run(0).inputs, original.input_ports, origin, False)
        _require_model_order(prop, bool((np.diff(places) > 0).all()))

    candidate, rounds, seconds = proto, 0, _FIRST_PROOF_SECONDS
    order, reports = list(range(len(opened))), dict[int, Report]()
    trainer: Trainer | None = None

    @np.errstate(all="ignore")
    def train(clock: Deadline) -> None:
        nonlocal trainer
        trainer = trainer or _trainer(original, kept, decision)
        for place, report in reports.items():
            entries = (prop.entry for prop in report.properties if not clock.passed)
            trainer.heed(opened[place].compiled, models[place], entries)
        trainer.train(clock)

    with bar(1.0, bar_format="{elapsed}{postfix}", disable=not progress) as shown:
        while True:
            _show(shown, f"round {rounds}: proving")
            reports = _proved(opened, order, candidate, deadline, watch, seconds, stops_early=rounds > 0)
            if (is_done := all(report.certified for report in reports.values())) or deadline.passed:
                break
            _show(shown, f"round {rounds + 1}: training")
            training = deadline.within()
            training.run(partial(train, training), partial(watch, ()))
            if deadline.passed:
                break
            assert trainer
            order.sort(key=lambda place: place not in reports or reports[place].certified)
            seconds *= _PROOF_GROWTH if any(report.outcome == "timeout" for report in reports.values()) else 1
            candidate, rounds = with_weights(proto, trainer.weights), rounds + 1

    changes, compiled = None, [spec.compiled for spec in opened]
    if is_done:
        with protecting(inputs):
            write_atomically({output: candidate.SerializeToString()})
        regions = region_boxes(compiled, len(tested))
        repaired = Model(candidate, str(output), input_shapes=original.input_shapes)
        changes = compare(original.net, repaired.net, tested, source, decision, regions)
    joined = Report.joined([reports[place] for place in sorted(reports)], inputs | {InputFile.at(output)})
    signature = compiled[0].properties[0].signature
    return RepairReport(is_done, output, joined, changes, rounds, deadline.elapsed, decision, signature)


def _show(shown: tqdm[Any], stage: str) -> None:
    shown.set_postfix_str(stage, refresh=False)
    shown.update(0)


def _opened(spec: AnySpec, model: onnx.ModelProto, *, needs_property: bool = True) -> Specification:
    if isinstance(spec, Specification):
        return spec
    if not isinstance(spec, Compilable):
        return read_spec(spec, needs_property=needs_property)
    opened = Specification(spec.compiled_for(model), "", None)
    opened.files = spec.files
    return opened


def _check_specs(specs: Sequence[Specification]) -> None:
    if not specs:
        raise PropcError("repair needs at least one spec")
    for prop in (prop for spec in specs for prop in spec.compiled.properties):
        if len({run.model for run in prop.signature.runs}) > 1 or any(t.hidden for t in prop.signature.outputs):
            hint = "leave it out with `--property`, and certify it afterwards"
            raise PropcError(
                f"`{prop.name}` reads several models or a hidden tensor, which repair does not train on",
                prop.span,
                hint,
            )


def _input_shapes(specs: Sequence[Specification], models: Sequence[Models]) -> dict[str, Shape]:
    """Those that every property feeds the model."""
    found = []
    for spec, own in zip(specs, models, strict=True):
        for prop in spec.compiled.properties:
            system = own.system(prop.signature)
            _require_model_order(prop, system.is_in_model_order)
            found += [model.input_shapes for model in system.models if isinstance(model, Model)]
    if any(shapes != found[0] for shapes in found):
        raise PropcError("the specs give the model inputs of different shapes", hint="repair one size at a time")
    return found[0]


def _require_model_order(prop: CompiledProperty, is_in_order: bool) -> None:
    if not is_in_order:
        message = "repair numbers samples and scores in the model's order, and the spec's declarations have another"
        raise PropcError(message, prop.span, "declare the inputs and outputs in the model's order")


def _samples(model: Model, specs: Sequence[Specification], given: Any) -> tuple[Array, Array, str]:
    """The points to keep the behaviour on, those to compare on, and what the latter are."""
    size = sum(model.input_sizes)
    if given is None:
        count = int(np.clip(min(_POOL_PRODUCTS // products(model.net), _POOL_VALUES // size), 256, 400_000))
        (boxes, source), random = domain_boxes([spec.compiled for spec in specs], size), np.random.default_rng(0)
        return sample(boxes, count, random), sample(boxes, min(count, 100_000), random), f"fresh samples of {source}"
    points = load_array("samples", given)
    if not points.ndim or points.size != len(points) * size:
        raise PropcError(f"the samples have the shape {list(points.shape)}, but each must hold {size} input value(s)")
    points = np.ascontiguousarray(points.reshape(-1, size).T, np.float32)
    return points, points, "given samples"


def _trainer(model: Model, points: Array, decision: Decision) -> Trainer:
    if not (names := trainable(model.proto, model.net)):
        raise PropcError(f"{model.origin} stores no weight of a dense or convolutional layer that could be changed")
    outputs = Evaluator(model.net, np.float32).outputs(points)
    if not (is_finite := np.isfinite(outputs).all(axis=0)).any():
        raise PropcError(f"{model.origin} is not finite on any sample")
    behaviour = Behaviour(points[:, is_finite], outputs[:, is_finite], decision, np.random.default_rng(2))
    return Trainer(model.net, names, behaviour, int(np.clip(_BATCH_PRODUCTS // products(model.net), 32, 1024)))


def _proved(
    specs: Sequence[Specification],
    order: Sequence[int],
    model: onnx.ModelProto,
    deadline: Deadline,
    watch: Watch,
    seconds: float,
    stops_early: bool,
) -> dict[int, Report]:
    """By spec. Each property gets about `seconds`."""
    reports = {}
    for place in order:
        members = sum(prop.member_count for prop in specs[place].compiled.properties)
        limit, started = deadline.within(seconds * members**0.5), deadline.elapsed
        report = run_search(lambda spec=specs[place]: spec, model, limit, Options(), False, watch=watch)  # type: ignore[misc]
        reports[place] = replace(report, seconds=deadline.elapsed - started)
        if stops_early and not reports[place].certified:
            break
    return reports
