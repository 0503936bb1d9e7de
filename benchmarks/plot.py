"""The plot of docs/benchmarks.md: speed-ups beside their targets, and instances solved by time."""

import csv
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter
from targets import TARGETS


def draw(figures: dict[str, float], families: Path, output: Path) -> None:
    figure = Figure((12, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    shown = {key: target for key, target in TARGETS.items() if target.is_speed_up and key in figures}
    texts = [target.text for target in shown.values()]
    bars = left.barh(texts, [figures[key] - 1 for key in shown], left=1, color="#3b6ea5")
    left.bar_label(bars, [f"{figures[key]:.1f}" for key in shown], padding=6)
    left.plot([target.limit for target in shown.values()], texts, "k|", markersize=20, markeredgewidth=2)
    left.set(xscale="log", xlim=(0.9, 100), xlabel="Times faster than the peer (the mark is the target)")
    left.invert_yaxis()

    solved = defaultdict(list)
    for row in csv.DictReader(families.read_text(encoding="utf-8").splitlines() if families.exists() else []):
        if row["answer"] in ("sat", "unsat") and float(row["seconds"]) <= float(row["limit"]):
            solved[row["tool"]].append(float(row["seconds"]))
    for tool, seconds in sorted(solved.items(), key=lambda item: -len(item[1])):
        right.step(sorted(seconds), range(1, len(seconds) + 1), where="post", label=tool)
        right.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), handlelength=0.8)
    right.set(xscale="log", xlabel="Seconds for the whole process", ylabel="Instances solved, of thirty families")
    for axes in (left, right):
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=90)
