"""Time until a network is certified against a disjunctive spec, beside the same loop on auto_LiRPA.

    python benchmarks/training_time.py

The loop is the controller's of `docs/training.md`, with the same seeds, cells, draws, hinge and schedule. Only
the bounds differ: auto_LiRPA bounds the network followed by the spec's min/max head, or by its ReLU form in
release 0.3. A run ends at the first epoch after which its own bounds certify every cell, or after 100.
Setting up counts. Figures are means over five seeds.
"""

import tempfile
from pathlib import Path
from time import perf_counter

import lirpa
import numpy as np
import torch
from measuring import record
from torch import nn

import propc
from propc.compiler.system import Models
from propc.runtime.training.cells import Partition
from propc.runtime.training.loop import Settings
from propc.runtime.training.targets import Engine, targets_of
from propc.runtime.training.views import View

SETTINGS = Settings(num_epochs=100, warm_up_epochs=5, weight_ramp_epochs=20, max_cells=128, max_depth=8)
SPECS = {
    "dead band": "abs(y[0]) <= 0.1 and abs(y[1]) >= 0.03",
    "not both large": "abs(y) <= 0.1 and (y[0] <= 0.02 or y[1] <= 0.02)",
    "cover": "y[0] >= -0.01 or y[1] >= -0.01 or y[0] + y[1] <= -0.15",
}


def train(spec, seed: int, uses_peer: bool, epochs: int = SETTINGS.num_epochs) -> tuple[float, int, float, bool]:
    """Seconds, epochs, the task loss, and whether it ended certified."""
    torch.manual_seed(seed)
    model, states = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)), torch.rand(256, 2) * 2 - 1
    optimiser, started = torch.optim.Adam(model.parameters()), perf_counter()
    cells = Partition(list(targets_of(spec.compiled, Models(spec.compiled, model), Engine(), in_model_units=True)))
    if uses_peer:
        peer = lirpa.bounded(nn.Sequential(model, spec.head(relu=lirpa.IS_OLD).float()), states[:1])

    def margins(draw):
        if uses_peer:
            return peer(torch.tensor(draw.lower).float(), torch.tensor(draw.upper).float(), "CROWN-IBP")
        return View(draw).lower_margins("CROWN-IBP")

    for epoch in range(epochs):
        for batch, inputs in enumerate(states[torch.randperm(256)].split(32)):
            loss = (model(inputs) + 0.05 * inputs).square().mean()
            if ramp := SETTINGS.ramp(epoch, (batch + 1) / 8):
                loss = loss + 20 * ramp * (1e-3 - margins(*cells.draw(8))).relu().sum(1).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        if ramp:
            with torch.no_grad():
                lowest = margins(*cells.every()).amin(1).numpy().astype(np.float64)
            if (lowest > 0).all():
                break
            cells.refine(lowest, SETTINGS)
    seconds = perf_counter() - started
    assert (lowest <= 0).any() or propc.certify(spec, model).certified
    return seconds, epoch + 1, (model(states) + 0.05 * states).square().mean().item(), (lowest > 0).all()


def warm_up(spec) -> None:
    """Imports and first calls."""
    for uses_peer in (False, True):
        train(spec, 0, uses_peer, epochs=6)


if __name__ == "__main__":
    columns = "  epochs  task loss certified"
    print(f"{'auto_LiRPA ' + lirpa.VERSION:22} propc: s{columns[1:]} | peer: s{columns} | ratio")
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, formula in SPECS.items():
            path = Path(scratch, "spec.prop")
            path.write_text(f"input x[2] in [-1, 1]\noutput y[2]\nproperty p {{ require {formula} }}")
            spec = propc.load(path)
            warm_up(spec)
            runs = [[train(spec, seed, uses_peer) for seed in range(5)] for uses_peer in (False, True)]
            ours, theirs = ([np.mean(column) for column in zip(*own, strict=True)] for own in runs)
            shown = " | ".join(
                f"{s:7.2f} {epochs:7.1f} {loss:10.5f} {share:9.0%}" for s, epochs, loss, share in (ours, theirs)
            )
            print(f"{name:23} {shown} | {theirs[0] / ours[0]:5.2f}", flush=True)
            ratios.append(theirs[0] / ours[0])
    record("to certified", min(ratios))
