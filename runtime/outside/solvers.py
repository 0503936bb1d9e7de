"""The command lines of other solvers, and their answers."""

import math
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from propc.runtime.outside.processes import text_of
from propc.speclang.errors import PropcError
from propc.speclang.files import write_atomically

Answer = Literal["sat", "unsat", "unknown", "timeout"]

_ANSWERS: dict[str, Answer] = {
    "sat": "sat",
    "unsat": "unsat",
    "unknown": "unknown",
    "timeout": "timeout",
    "timed-out": "timeout",
}
_LONGEST_SECONDS = 10**6  # Stands for no limit, since some solvers have a short one by default.
_RESULT = "result.txt"
_HINT = "give a command such as `vibecheck`, `abcrown: python abcrown.py` or `neuralsat: python main.py`"


@dataclass(frozen=True, slots=True)
class Solver:
    """A solver with the VNN-LIB standard's command line. `words` are the user's, to which the query is added."""

    words: tuple[str, ...]

    @property
    def name(self) -> str:
        return Path(self.words[0]).name

    @property
    def vnnlib_version(self) -> int:
        return 2

    def command(self, query: Path, networks: Mapping[str, Path], seconds: float, scratch: Path) -> list[str]:
        cut = self.words.index("verify", 1) if "verify" in self.words[1:] else len(self.words)
        models = (word for name, path in networks.items() for word in ("--network", f"{name}={path}"))
        return [*self.words[:cut], "verify", str(query), *models, "--timeout", _whole(seconds), *self.words[cut + 1 :]]

    def result(self, stdout: str, scratch: Path) -> str:
        """The answer's line, and the witness after it."""
        return stdout

    def inputs(self, result: str, count: int) -> list[str]:
        """The witness's values for a query of one input tensor, X."""
        lines = [line for line in result.splitlines() if line.strip()]
        return lines[2 : 2 + count] if lines[1:] and lines[1].split()[0] == "X" else []

    def doubt(self, stdout: str) -> str:
        """Why its `unsat` may not be about the graph that it was given."""
        return ""


class _CompetitionSolver(Solver):
    """It reads VNN-LIB 1.0, and writes VNN-COMP's result file."""

    @property
    def vnnlib_version(self) -> int:
        return 1

    def command(self, query: Path, networks: Mapping[str, Path], seconds: float, scratch: Path) -> list[str]:
        if len(networks) != 1:
            raise PropcError(f"{self.name} takes one network")
        (network,) = networks.values()
        return [*self.words, *map(str, self._options(query, network, scratch)), "--timeout", _whole(seconds)]

    def _options(self, query: Path, network: Path, scratch: Path) -> list[str | Path]:
        raise NotImplementedError

    def result(self, stdout: str, scratch: Path) -> str:
        return text_of(scratch / _RESULT)

    def inputs(self, result: str, count: int) -> list[str]:
        values = dict(re.findall(r"\(\s*(X_[0-9]+)\s+([^\s()]+)\s*\)", result))
        return [values[name] for index in range(count) if (name := f"X_{index}") in values]


class _AlphaBetaCrown(_CompetitionSolver):
    @property
    def name(self) -> str:
        return "alpha-beta-CROWN"

    def _options(self, query: Path, network: Path, scratch: Path) -> list[str | Path]:
        files: list[str | Path] = ["--results_file", scratch / _RESULT, "--cex_path", scratch / "witness.txt"]
        if not any(word.partition("=")[0] == "--config" for word in self.words):
            # It fails without a file of settings, but an empty one will do.
            write_atomically({scratch / "defaults.yaml": b"{}\n"})
            files += ["--config", scratch / "defaults.yaml"]
        return ["--onnx_path", network, "--vnnlib_path", query, *files, "--save_adv_example"]

    def doubt(self, stdout: str) -> str:
        # It compares its torch copy of the graph with ONNX Runtime, but carries on if they differ.
        return "its own copy of the graph gave other outputs" if "not be converted correctly" in stdout else ""


class _NeuralSat(_CompetitionSolver):
    @property
    def name(self) -> str:
        return "NeuralSAT"

    def _options(self, query: Path, network: Path, scratch: Path) -> list[str | Path]:
        return ["--net", network, "--spec", query, "--result_file", scratch / _RESULT, "--export_cex"]


_KINDS: dict[str, type[Solver]] = {"abcrown": _AlphaBetaCrown, "neuralsat": _NeuralSat}


def parse_solver(text: str) -> Solver:
    """`[abcrown:|neuralsat:] COMMAND`. The command is split at spaces outside quotes, and nothing is expanded."""
    if os.name != "posix":
        raise PropcError("outside solvers need Linux or macOS")
    if not isinstance(text, str) or "\0" in text:
        raise PropcError(f"a solver is given as text, and not as {text!r}", hint=_HINT)
    prefix, colon, rest = text.strip().partition(":")
    kind, command = (_KINDS[prefix.lower()], rest) if colon and prefix.lower() in _KINDS else (Solver, text)
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise PropcError(f"cannot read the solver's command: {str(error).lower()}", hint=_HINT) from None
    if not words:
        raise PropcError("the solver's command is empty", hint=_HINT)
    if not shutil.which(words[0]):
        raise PropcError(f"the solver `{words[0]}` is not a program that can be run", hint=_HINT)
    return kind(tuple(words))


def answer_in(result: str) -> Answer | None:
    """Only a first line that is an answer and nothing else counts."""
    return _ANSWERS.get(result.lstrip().partition("\n")[0].strip())


def _whole(seconds: float) -> str:
    return str(max(1, math.ceil(min(seconds, _LONGEST_SECONDS))))
