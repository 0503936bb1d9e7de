"""Adds a spec to an ordinary training loop, and plots the result to `plain_loop.png`.

The task asks for actions of up to 0.2, and the spec allows 0.1, so the spec holds the network back.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import propc

torch.manual_seed(0)
spec = propc.load(Path(__file__).parents[1] / "controller.prop")
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer, penalty = torch.optim.Adam(model.parameters(), lr=3e-3), spec.loss(model, method="CROWN-IBP", margin=5e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)

for _ in range(1500):
    states = torch.rand(64, 2) * 2 - 1
    task = (model(states) + 0.2 * states).square().mean()
    optimizer.zero_grad()
    (task + penalty()).backward()
    optimizer.step()
    scheduler.step()

report = propc.certify(spec, model)
print(report)

line = torch.linspace(-1, 1, 200)
figure, axes = plt.subplots(layout="constrained")
axes.axhspan(-0.1, 0.1, color="tab:green", alpha=0.15, label="allowed")
axes.plot(line, -0.2 * line, "--", color="grey", label="task")
axes.plot(line, model(torch.stack([line, 0 * line], 1))[:, 0].detach(), label="network")
axes.set(xlabel="x[0]", ylabel="y[0]", title=report.outcome)
axes.legend()
figure.savefig("plain_loop.png")
