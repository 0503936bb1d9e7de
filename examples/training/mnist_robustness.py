"""Trains a classifier with and without `robustness.prop`, and plots certified accuracy to `mnist_robustness.png`."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from digits import load_digits
from torch import nn

import propc

SPEC, EPOCHS, RADII = Path(__file__).parents[1] / "robustness.prop", 8, [0.01, 0.03, 0.05]
(images, labels), (test_images, test_labels) = load_digits()


def normalized(batch: torch.Tensor) -> torch.Tensor:
    return (batch - 0.1307) / 0.3081


def train(weight: float) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    spec = propc.load(SPEC, data={"images": images, "labels": labels}, defines={"eps": 0.05})
    optimizer, penalty = torch.optim.Adam(model.parameters()), spec.loss(model, loss="cross_entropy", batch_size=50)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(50):
            loss = nn.functional.cross_entropy(model(normalized(images[batch])), labels[batch])
            optimizer.zero_grad()
            (loss + weight * min(1, epoch / 3) * penalty() if weight else loss).backward()
            optimizer.step()
    return model


specs = [propc.load(SPEC, data={"images": test_images, "labels": test_labels}, defines={"eps": eps}) for eps in RADII]
figure, axes = plt.subplots(layout="constrained")
shares = {}
for name, weight in (("plain", 0), ("with the spec", 1)):
    model = train(weight)
    accuracy = (model(normalized(test_images)).argmax(1) == test_labels).float().mean().item()
    bounded = [sum(margins.min() > 0 for margins in spec.bounds(model).values()) / len(test_labels) for spec in specs]
    shares[name] = [accuracy, *bounded]
    print(f"{name}: accuracy {accuracy:.1%}; bounded by CROWN at radius {RADII[-1]}: {bounded[-1]:.1%}")
    axes.plot([0, *RADII], shares[name], "o-", label=name)
axes.set(xlabel="radius", ylabel="test digits that CROWN shows to be robust", ylim=(0, 1))
axes.legend()
figure.savefig("mnist_robustness.png")
