"""One training step, bounds and backward pass, beside auto_LiRPA.

    python benchmarks/training_step.py

propc's step is a call of `spec.loss`, with its draw of cells. Both use the same network, boxes of the same size,
the same rows and a hinge that every row pays. Times are medians of alternating steps. Memory is how far a step
raises the resident size, on Linux.
"""

import ctypes
import re
import statistics
from itertools import pairwise
from pathlib import Path
from time import perf_counter

import lirpa
import torch
from measuring import record
from torch import nn

import propc

MARGIN = 1e4


def dense(*sizes: int) -> nn.Module:
    return nn.Sequential(*[layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())][:-1])


def cases():
    """Name, network, input shape, boxes and their radius."""
    yield "2-32-2", dense(2, 32, 2), (2,), 8, 0.25
    yield "ACAS Xu size", dense(5, *[50] * 6, 5), (5,), 256, 0.05
    yield "784-256-256-10", dense(784, 256, 256, 10), (784,), 128, 0.01
    convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()
    yield "two convolutions", nn.Sequential(*convolutions, *dense(1568, 100, 10)), (1, 28, 28), 64, 0.01


def megabytes(step) -> float:
    def status(key: str) -> float:
        return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step()
    return status("VmHWM") - before


def compare(model: nn.Module, shape, count: int, radius: float, method: str) -> tuple[list[float], list[float]]:
    centres, outputs, y = torch.rand(count, *shape), model[-1].out_features, propc.Outputs()
    lower, upper = centres - radius, centres + radius
    formula = propc.And(*(y[0] > y[j] for j in range(1, outputs)))
    spec = propc.PropertySpec("p", formula, map(propc.Box, lower, upper))
    penalty = spec.loss(model, method, batch_size=count, margin=MARGIN, refine_every=0)
    peer, rows = lirpa.bounded(model, centres[:1]), torch.eye(outputs)[:1] - torch.eye(outputs)[1:]

    def step(loss) -> float:
        started = perf_counter()
        model.zero_grad()
        loss().backward()
        return perf_counter() - started

    losses = penalty, lambda: (MARGIN - peer(lower, upper, method, rows.expand(count, -1, -1))).relu().sum() / count
    for loss in losses:
        step(loss)
    rounds = []
    while sum(map(sum, rounds)) < 3 or len(rounds) < 2:
        rounds.append([step(loss) for loss in losses])
    peer = lirpa.bounded(model, centres[:1])  # A new one, without the tensors that it keeps from its last step.
    memory = [megabytes(lambda loss=loss: step(loss)) for loss in losses]
    return list(map(statistics.median, zip(*rounds, strict=True))), memory


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{'auto_LiRPA ' + lirpa.VERSION:28}  propc ms   peer ms  ratio  propc MB  peer MB")
    ratios = []
    for name, *case in cases():
        for method in ("IBP", "CROWN-IBP", "CROWN"):
            (ours, theirs), memory = compare(*case, method)
            ratios.append(theirs / ours)
            times = f"{ours * 1e3:9.2f} {theirs * 1e3:9.2f} {ratios[-1]:6.2f}"
            print(f"{name:18} {method:9} {times} {memory[0]:9.1f} {memory[1]:8.1f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    record("step mean", statistics.geometric_mean(ratios)), record("step least", min(ratios))
