"""Trains the bundled controller: `python examples/train_controller.py controller.onnx`.

It imitates `-0.08 * x`, and the spec's torch head pushes every margin above 0.01 at sampled points.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import propc


def main(output: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    head = propc.load(Path(__file__).with_name("controller.prop")).head()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(600):
        states = torch.rand(256, 2) * 2 - 1
        actions = model(states)
        loss = (actions + 0.08 * states).square().mean() + (0.01 - head(actions)).relu().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.onnx.export(model, (torch.zeros(1, 2),), output, input_names=["x"], output_names=["y"], dynamo=False)


if __name__ == "__main__":
    main(sys.argv[1])
