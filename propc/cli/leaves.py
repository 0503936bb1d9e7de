"""The commands for TorchLean's leaf artifacts and bound certificates."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from propc.cli.options import UNDECIDED, VIOLATED, Opener, spec_options, takes_spec
from propc.cli.paths import INPUT, OUTPUT_IN_ANY_FOLDER
from propc.runtime.leaves.verdict import (
    ALPHA_BETA_NODE,
    CHECKERS,
    COVERAGE_EFFORT,
    IBP_NODE,
    IBP_OUTPUT,
    LEAF,
    Verdict,
)

_LEAF_OPTIONS = ("coverage", "effort")
_NETWORK_OPTIONS = ("model", "spec", "defines", "data", "properties")
_PROOF_OPTIONS = ("arithmetic", "output_semantics")
_OUTPUT_OPTIONS = ("node", "splits")


@click.group()
def leaves() -> None:
    """Check and convert TorchLean's leaf artifacts and bound certificates."""


def _finish(verdict: Verdict) -> None:
    click.echo(verdict)
    if not verdict:
        click.echo(f"error: {verdict.summary}", err=True)
        sys.exit(VIOLATED if verdict.outcome == "rejected" else UNDECIDED)


def _refuse_unread_options(kind: str, has_network: bool) -> None:
    """An option that is silently ignored would make a pass look like more than it is."""
    context = click.get_current_context()
    read: tuple[str, ...] = (
        _LEAF_OPTIONS if kind == LEAF else _NETWORK_OPTIONS + (_OUTPUT_OPTIONS if kind == IBP_OUTPUT else ())
    )
    if kind == LEAF and has_network:
        read += _NETWORK_OPTIONS + _PROOF_OPTIONS
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if is_given and option.name not in ("file", "kind", *read):
            unless = " without FILE, --model and --spec" * (kind == LEAF and option.name not in _OUTPUT_OPTIONS)
            raise click.UsageError(f"the {kind} checker does not take {option.opts[0]}{unless}")


@leaves.command()
@click.argument("file", type=INPUT, required=False)
@click.option("--kind", type=click.Choice(list(CHECKERS)), default=LEAF, show_default=True, help="The checker.")
@click.option("--coverage", is_flag=True, help="Also check that the leaves cover the root.")
@click.option(
    "--effort", type=click.IntRange(0), default=COVERAGE_EFFORT, show_default=True, help="Steps allowed for coverage."
)
@click.option("--model", type=INPUT, help="The ONNX network, to recompute the bounds.")
@click.option("--spec", type=INPUT, help="What the leaves bound, or a bound certificate's input box.")
@spec_options
@click.option("--node", help="For ibp-output: a node's number or tensor name, if not the model's output.")
@click.option("--splits", type=click.IntRange(0), default=0, help="For ibp-output: how often to halve the input.")
def check(file: Path | None, kind: str, coverage: bool, effort: int, **network: Any) -> None:
    """Check a leaf artifact or a bound certificate. Without FILE, check a small sample artifact."""
    from propc.runtime.leaves.artifact import read_artifact, sample_artifact
    from propc.runtime.leaves.leaf_check import check_leaves

    _refuse_unread_options(kind, has_network := bool(file and network["model"] and network["spec"]))
    if kind == LEAF and not has_network:
        _finish(check_leaves(read_artifact(file) if file else sample_artifact(), coverage=coverage, effort=effort))
    elif not (file and has_network):
        raise click.UsageError(f"the {kind} checker needs FILE, --model and --spec")
    elif kind == LEAF:
        del network["node"], network["splits"]
        _finish(_recompute_leaves(file, coverage, effort, **network))
    else:
        _finish(_check_certificate(file, kind, **network))


def _recompute_leaves(file: Path, coverage: bool, effort: int, model: Path, spec: Path, **loading: Any) -> Verdict:
    from propc import checking
    from propc.api import load
    from propc.runtime.leaves.artifact import read_artifact
    from propc.runtime.leaves.recompute import Entries, check_leaves_against

    artifact, entries = read_artifact(file), Entries(load(spec, **loading).compiled, model)
    verdict = check_leaves_against(artifact, entries, coverage=coverage, effort=effort)
    covered = checking.coverage(entries.whole.arithmetic, entries.whole.allowances)
    return replace(verdict, findings=(*verdict.findings, f"[arithmetic] {covered}"))


def _check_certificate(
    file: Path, kind: str, model: Path, spec: Path, node: str | None, splits: int, **loading: Any
) -> Verdict:
    from propc.api import read_spec
    from propc.runtime.leaves.certificates import check_crown_nodes, check_ibp_nodes, check_ibp_output
    from propc.runtime.leaves.problem import Problem

    problem = Problem.of(model, read_spec(spec, **loading, needs_property=False).compiled)
    if kind == IBP_OUTPUT:
        return check_ibp_output(file, problem, node=node, splits=splits)
    if kind == IBP_NODE:
        return check_ibp_nodes(file, problem)
    return check_crown_nodes(file, problem, phases=kind == ALPHA_BETA_NODE)


def _numbers(ctx: click.Context, option: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"expected numbers with commas between them, not {text!r}") from None


@leaves.command("convert")
@click.argument("dump", type=INPUT)
@click.option("-o", "--out", type=OUTPUT_IN_ANY_FOLDER, help="The artifact to write.  [default: $ABCROWN_ARTIFACT_OUT]")
@click.option("--root-lo", callback=_numbers, metavar="A,B,...", help="The root's lower ends, over any in DUMP.")
@click.option("--root-hi", callback=_numbers, metavar="A,B,...", help="The root's upper ends.")
@click.option("--check", "then_check", is_flag=True, help="Run the leaf checker on the file written.")
def convert_dump(
    dump: Path, out: Path | None, root_lo: list[float] | None, root_hi: list[float] | None, then_check: bool
) -> None:
    """Turn a verifier's DUMP of terminal boxes into a leaf artifact."""
    from propc.runtime.leaves.artifact import read_artifact
    from propc.runtime.leaves.convert import convert
    from propc.runtime.leaves.leaf_check import check_leaves

    if (root_lo is None) != (root_hi is None):
        raise click.UsageError("give both --root-lo and --root-hi, or neither")
    written = convert(dump, out, root_lo=root_lo, root_hi=root_hi)
    if written.root_is_envelope:
        click.echo("warning: the root is the leaves' envelope, which may be smaller than the property's box", err=True)
    click.echo(f"wrote {written.path}")
    if then_check:
        _finish(check_leaves(read_artifact(written.path)))


@leaves.command()
@click.argument("certificate", type=INPUT)
@takes_spec
@click.option("--model", type=INPUT, required=True, help="The ONNX network.")
@click.option("-o", "--out", type=OUTPUT_IN_ANY_FOLDER, required=True, help="The artifact to write.")
def export(open_spec: Opener, certificate: Path, model: Path, out: Path) -> None:
    """Write the input splits of CERTIFICATE, which proves SPEC, as a leaf artifact."""
    from propc.runtime.checker.certificate import parse_certificate
    from propc.runtime.leaves.export import export_leaves
    from propc.runtime.leaves.recompute import Entries
    from propc.speclang.files import make_folder, read_bytes, write_atomically

    proofs, spec = parse_certificate(read_bytes(certificate), str(certificate)), open_spec()
    artifact = export_leaves(proofs, Entries(spec.compiled, model))
    make_folder(out.parent)
    write_atomically({out: f"{json.dumps(artifact.document())}\n".encode()})
    click.echo(f"wrote {out}, with {len(artifact.leaves)} leaves")


@leaves.command("list")
@click.option("--model", type=INPUT, help="List this network's nodes instead, as certificates number them.")
def list_checkers(model: Path | None) -> None:
    """Name the checkers, and the level that each establishes."""
    if model:
        from propc.runtime.leaves.graph import read_graph

        for number, node in enumerate(read_graph(model).nodes):
            click.echo(f"{number}: {node.kind}({', '.join(map(str, node.parents))}), size {node.size}, {node.name}")
    else:
        for name, (level, purpose) in CHECKERS.items():
            click.echo(f"{name:<22} {level}: {purpose}")
