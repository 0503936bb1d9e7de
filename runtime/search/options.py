"""How a search is to run."""

from dataclasses import dataclass

from propc.speclang.files import StrPath


@dataclass(frozen=True, slots=True)
class Options:
    attack: bool = True
    is_query: bool = False  # Stop at the first witness, and take an empty region as proved, not as an error.
    device: str = "cpu"
    solver: str | None = None  # For what stays open, with a folder that keeps its files.
    solver_files: StrPath | None = None
    jobs: int = 1  # Local processes that share the work, or else the address of a Dask scheduler.
    cluster: str | None = None
