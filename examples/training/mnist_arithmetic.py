"""Predicts two digits and, separately, their sum; a property ties the three together near each pair of images.

It plots the certified share of test pairs, with and without the property, to `mnist_arithmetic.png`.
"""

import hashlib

import matplotlib.pyplot as plt
import torch
from digits import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from propc import And, Box, Outputs, PropertyModelWrapper, PropertySpec

RADIUS, TOLERANCE = 0.01, 0.5


class Adder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU())
        self.digit, self.total = nn.Linear(64, 1), nn.Linear(128, 1)

    def forward(self, pair: torch.Tensor) -> torch.Tensor:
        first, second = self.features(pair[:, 0]), self.features(pair[:, 1])
        return torch.cat([self.digit(first), self.digit(second), self.total(torch.cat([first, second], 1))], 1)


class Neighbourhoods:
    """A box around each pair, made on demand."""

    def __init__(self, pairs: torch.Tensor) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Box:
        return Box((self.pairs[index] - RADIUS).clamp(0, 1), (self.pairs[index] + RADIUS).clamp(0, 1))

    def to_dict(self) -> dict:
        return {"radius": RADIUS, "sha256": hashlib.sha256(self.pairs.numpy().tobytes()).hexdigest()}


def paired(images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = labels.view(-1, 2).float()
    return images.view(-1, 2, 28, 28), torch.cat([values, values.sum(1, keepdim=True)], 1)


(pairs, values), (test_pairs, test_values) = (paired(*part) for part in load_digits())
y = Outputs()
adds_up = And(y[0] + y[1] - y[2] <= TOLERANCE, y[2] - y[0] - y[1] <= TOLERANCE)
consistent = PropertySpec("consistent", adds_up, [Neighbourhoods(pairs)[0]])


def wrapped(model: nn.Module, boxes: torch.Tensor, weight: float) -> PropertyModelWrapper:
    return PropertyModelWrapper(
        model,
        (2, 28, 28),
        [consistent],
        nn.MSELoss(),
        num_epochs=10,
        property_dataset=Neighbourhoods(boxes),
        property_weight=weight,
        margin=0.1,
        warm_up_epochs=2,
        weight_ramp_epochs=2,
    )


shares = {}
for name, weight in (("plain", 0.0), ("with the property", 2.0)):
    torch.manual_seed(0)
    model = wrapped(Adder(), pairs, weight).train_model(DataLoader(TensorDataset(pairs, values), 32, shuffle=True))
    shares[name] = wrapped(model, test_pairs, 0.0).certify_properties()["certified_fraction"]
    error = (model(test_pairs) - test_values).abs().mean().item()
    print(f"{name}: mean error {error:.2f}; certified on {shares[name]:.1%} of the test pairs")

figure, axes = plt.subplots(layout="constrained")
axes.bar(list(shares), list(shares.values()))
axes.set(ylabel="certified test pairs", ylim=(0, 1), title=f"The sum is consistent to {TOLERANCE}, at radius {RADIUS}")
figure.savefig("mnist_arithmetic.png")
