"""Reruns the benchmarks one after another, lists each target with its figure, and draws the plot.

    python benchmarks/run.py CORPUS FOLDER [--peers peers.toml] [--only A,B]

CORPUS/instances holds VNN-COMP's families, each a folder with `instances.csv` and `expected.csv`. FOLDER keeps each
script's output, and the figures of those that `--only` leaves out. docs/benchmarks.md describes the peers' file.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from measuring import FIGURES_VARIABLE
from plot import draw
from targets import TARGETS


def scripts(corpus: Path, folder: Path, peers: Path | None) -> dict[str, list[object]]:
    tables = tomllib.loads(peers.read_text(encoding="utf-8")) if peers else {}
    vibecheck = shlex.split(tables["vibecheck"]["solver"])[:1] if "vibecheck" in tables else []
    families = corpus / "instances"
    acasxu, others = families / "acasxu", ["--peers", peers] if peers else []
    fused = [f"vibecheck={shlex.quote(path)} verify {{query}} --network N={{model}} --device cpu" for path in vibecheck]
    return {
        "acasxu": [acasxu, *vibecheck],
        "certificates": [acasxu],
        "scaling": [acasxu],
        "reading": [corpus],
        "compiling": [acasxu / "vnnlib" / "prop_2.vnnlib"],
        "timeouts": [],
        "training_step": [],
        "training_time": [],
        "features": ["--seed", 1],
        "repair": [families, folder / "repaired", *vibecheck],
        "relu_forms": [acasxu],
        "fused_graphs": [acasxu, *fused],
        "families": [families, "-o", folder / "families.csv", "--again", "--lanes", 2, *others],
    }


def run(name: str, arguments: list[object], folder: Path) -> bool:
    print(f"== {name}", flush=True)
    (figures := folder / f"{name}.figures").unlink(missing_ok=True)
    command = list(map(str, [sys.executable, "-u", Path(__file__).with_name(f"{name}.py"), *arguments]))
    environment = os.environ | {FIGURES_VARIABLE: str(figures)}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as script,
        (folder / f"{name}.txt").open("w", encoding="utf-8") as log,
    ):
        for line in script.stdout:
            print(line, end="", flush=True), log.write(line)
    return script.returncode == 0


def print_targets(figures: dict[str, float]) -> None:
    print("| Target | Limit | Measured | Met |\n| --- | --- | --- | --- |")
    for key, target in TARGETS.items():
        limit, figure = f"{'at least' if target.is_floor else 'at most'} {target.limit:,}", figures.get(key)
        if figure is None:
            print(f"| {target.text} | {limit} | not measured | |")
        else:
            is_met = figure >= target.limit if target.is_floor else figure <= target.limit
            shown = f"{figure:,.0f}" if figure >= 100 else f"{figure:.{5 if figure > 99 else 3}g}"
            print(f"| {target.text} | {limit} | {shown} | {'yes' if is_met else '**no**'} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--only", type=lambda text: list(filter(None, text.split(","))), metavar="A,B")
    given = parser.parse_args()
    known = scripts(given.corpus.resolve(), folder := given.folder.resolve(), given.peers)
    if unknown := set(given.only or ()) - known.keys():
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(known)}")
    folder.mkdir(parents=True, exist_ok=True)
    failed = [name for name in (known if given.only is None else given.only) if not run(name, known[name], folder)]
    found = dict(json.loads(line) for path in folder.glob("*.figures") for line in path.read_text().splitlines())
    print_targets(found)
    draw(found, folder / "families.csv", folder / "benchmarks.png")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
