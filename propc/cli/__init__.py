"""The command line. Each command imports what it needs, so that none pays for another's libraries."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NoReturn, TextIO, cast

import click

from propc import __version__
from propc.cli import leaves, proofs, repairs, solver, specs
from propc.cli.options import BAD_INPUT, UNDECIDED
from propc.cli.paths import guard_files
from propc.cli.streams import PatientStream
from propc.speclang.errors import PropcError

_ALL = [*specs.COMMANDS, *proofs.COMMANDS, *repairs.COMMANDS, *solver.COMMANDS, leaves.leaves]


@contextmanager
def _failures_as_exit_codes() -> Iterator[None]:
    """Left to click or to Python, each of these would end with exit code 1, which means violated."""
    try:
        yield
    except click.exceptions.Exit, click.UsageError:
        raise
    except KeyboardInterrupt, click.Abort:
        _stop("interrupted", UNDECIDED)
    except (PropcError, OSError) as error:
        _stop(f"error: {error}", BAD_INPUT)
    except MemoryError:
        _stop("error: out of memory", BAD_INPUT)
    except Exception:
        _stop(f"{traceback.format_exc()}\nerror: this is a fault in propc, and no verdict", BAD_INPUT)


def _stop(message: str, code: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(code)


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _failures_as_exit_codes():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        with _failures_as_exit_codes():
            super().invoke(ctx)


@click.group(cls=_Commands, commands=_ALL, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
@click.version_option(__version__, "--name", message="propc", help="Show the solver's name and exit.")
def commands() -> None:
    """Compile specifications of neural networks, and prove or refute them.

    \b
    Exit codes: 0 done or certified, 1 violated or rejected, 2 bad input or another error, 3 unknown or out of time.
    """


guard_files(commands)


def main() -> None:
    gc.disable()  # For the whole of one command, as `collector_paused` does for a call.
    # Idle BLAS threads would spin for long on the cores that the search's own threads need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "14")
    stdout = PatientStream(sys.stdout)
    sys.stdout = cast(TextIO, stdout)
    sys.stderr = cast(TextIO, PatientStream(sys.stderr))
    try:
        commands(obj=monotonic(), prog_name="propc")
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else BAD_INPUT
        if stdout.failure:
            click.echo(f"error: cannot write to stdout: {stdout.failure}", err=True)
            code = BAD_INPUT
        # A job that overran its deadline may still be running, and must not hold up the exit.
        os._exit(code)
