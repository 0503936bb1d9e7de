"""What several commands share: options, exit codes and the clock."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from functools import partial, reduce, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from propc.cli.paths import INPUT, INPUT_TEXT, OUTPUT_FOLDER
from propc.runtime.clock import Deadline

if TYPE_CHECKING:
    from propc.api import Specification

VIOLATED, BAD_INPUT, UNDECIDED = 1, 2, 3

Opener = Callable[[], "Specification"]
Command = Callable[..., None]

SEMANTICS = click.option(
    "--output-semantics",
    type=click.Choice(["unsafe", "safe"]),
    default="unsafe",
    show_default=True,
    help="Whether a VNN-LIB file's output assertions describe the bad case or the good one.",
)
ARITHMETIC = click.option(
    "--arithmetic", type=click.Choice(["real", "float32", "float64"]), help="What a proof must cover."
)
ATTACK = click.option("--attack/--no-attack", default=True, help="Without the attack, bounds alone decide.")
JOBS = click.option("--jobs", type=click.IntRange(1), default=1, help="How many local processes share the work.")
CLUSTER = click.option(
    "--cluster", type=INPUT_TEXT, metavar="ADDRESS", help="A Dask scheduler whose workers share the work."
)


def named_values(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """`NAME=VALUE` options. A model may come without a name."""
    pairs: dict[str, str] = {}
    for text in values:
        name, equals, value = text.partition("=")
        if option.name == "models" and (not equals or os.path.exists(text)):  # noqa: PTH110
            name, value = "", text
        elif not (name and value):
            raise click.BadParameter(f"expected {option.metavar}, not {text!r}")
        if name.strip() in pairs:
            raise click.BadParameter(f"`{name}` is given twice" if name else "several models need names: NAME=FILE")
        pairs[name.strip()] = value
    return pairs


def model_option(flag: str, required: bool, purpose: str) -> Callable[[Command], Command]:
    return click.option(
        flag,
        "models",
        type=INPUT_TEXT,
        multiple=True,
        required=required,
        callback=named_values,
        metavar="[NAME=]FILE",
        help=purpose,
    )


def spec_options(command: Command) -> Command:
    options = [
        click.option(
            "-D", "defines", multiple=True, callback=named_values, metavar="NAME=VALUE", help="Set a `param`."
        ),
        click.option(
            "--data",
            type=INPUT_TEXT,
            multiple=True,
            callback=named_values,
            metavar="NAME=FILE",
            help="Bind `data` to a .npy or .csv file.",
        ),
        click.option(
            "--property", "properties", multiple=True, metavar="NAME", help="Take only this property. Repeatable."
        ),
        ARITHMETIC,
        SEMANTICS,
    ]
    return reduce(lambda decorated, option: option(decorated), reversed(options), command)


def takes_spec(command: Command) -> Command:
    """Adds SPEC and its options, and hands the command a function that loads it."""

    @click.argument("spec", type=INPUT)
    @spec_options
    @wraps(command)
    def with_spec(spec: Path, **options: Any) -> None:
        from propc.api import load

        names = ("defines", "data", "properties", "arithmetic", "output_semantics")
        command(partial(load, spec, **{name: options.pop(name) for name in names}), **options)

    return with_spec


def takes_search_options(command: Command) -> Command:
    """Hands the command `options` for the search."""

    @ATTACK
    @click.option("--device", default="cpu", help="A torch device, such as `cuda`, for branch and bound.")
    @click.option("--solver", metavar="TEXT", help="Hand what stays open to this solver.")
    @click.option("--solver-files", type=OUTPUT_FOLDER, help="A folder that keeps what the solver read and wrote.")
    @JOBS
    @CLUSTER
    @wraps(command)
    def with_options(*arguments: Any, **others: Any) -> None:
        from propc.runtime.search.options import Options

        names = ("attack", "device", "solver", "solver_files", "jobs", "cluster")
        options = Options(**{name: others.pop(name) for name in names})
        command(*arguments, options=options, **others)

    return with_options


def deadline(timeout: float | None) -> Deadline:
    """Counted from the start of the command, imports included."""
    gc.enable()
    return Deadline(timeout, click.get_current_context().find_root().obj)
