"""One training step, bounds and backward pass, beside auto_LiRPA.

    python benchmarks/training_step.py [--device cuda]

propc's step is a call of `spec.loss`, with its draw of cells. Both use the same network, boxes of the same size,
the same rows and a hinge that every row pays. Times are medians of alternating steps. Memory is how far a step
raises the resident size, on Linux. On a GPU, a step ends when the GPU has finished it, and memory is what torch
reserves for the first step of a new penalty or bounded module, graphs included.
"""

import argparse
import ctypes
import gc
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


def gpu_megabytes(step) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    step()
    return (torch.cuda.max_memory_reserved() - before) / 2**20


def megabytes(step) -> float:
    def status(key: str) -> float:
        return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step()
    return status("VmHWM") - before


def compare(model: nn.Module, shape, count: int, radius: float, method: str, device: torch.device):
    """The median seconds of propc and of its peer, and their megabytes."""
    centres, outputs, y = torch.rand(count, *shape), model[-1].out_features, propc.Outputs()
    formula = propc.And(*(y[0] > y[j] for j in range(1, outputs)))
    spec = propc.PropertySpec("p", formula, map(propc.Box, centres - radius, centres + radius, strict=True))
    model, centres = model.to(device), centres.to(device)
    lower, upper = centres - radius, centres + radius
    rows = (torch.eye(outputs)[:1] - torch.eye(outputs)[1:]).to(device).expand(count, -1, -1)
    is_gpu = device.type == "cuda"

    def ours():
        return spec.loss(model, method, batch_size=count, margin=MARGIN, refine_every=0)

    def theirs():
        peer = lirpa.bounded(model, centres[:1])
        return lambda: (MARGIN - peer(lower, upper, method, rows)).relu().sum() / count

    def step(loss) -> float:
        started = perf_counter()
        model.zero_grad()
        loss().backward()
        if is_gpu:
            torch.cuda.synchronize()
        return perf_counter() - started

    losses = [ours(), theirs()]
    for loss in losses:
        step(loss)
    rounds = []
    while sum(map(sum, rounds)) < 3 or len(rounds) < 2:
        rounds.append([step(loss) for loss in losses])
    losses = [ours() if is_gpu else losses[0], theirs()]  # Anew, without the tensors that the last step has kept.
    memory = [(gpu_megabytes if is_gpu else megabytes)(lambda loss=loss: step(loss)) for loss in losses]
    return list(map(statistics.median, zip(*rounds, strict=True))), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    print(f"{'auto_LiRPA ' + lirpa.VERSION:28}  propc ms   peer ms  ratio  propc MB  peer MB")
    ratios = []
    for name, *case in cases():
        for method in ("IBP", "CROWN-IBP", "CROWN"):
            (ours, theirs), memory = compare(*case, method, device)
            ratios.append(theirs / ours)
            times = f"{ours * 1e3:9.2f} {theirs * 1e3:9.2f} {ratios[-1]:6.2f}"
            print(f"{name:18} {method:9} {times} {memory[0]:9.1f} {memory[1]:8.1f}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f}, least {min(ratios):.2f}")
    if device.type == "cuda":
        record("step mean on a GPU", mean)
    else:
        record("step mean", mean)
        record("step least", min(ratios))


if __name__ == "__main__":
    main()
