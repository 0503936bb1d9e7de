"""How tightly auto_LiRPA bounds a maximum, for each way to write it with ReLUs.

    python benchmarks/relu_forms.py ACASXU_FOLDER

The formula is ACAS Xu's property 3, a maximum of four rows, on 1,024 equal parts of its box and five networks.
"""

import itertools
import sys
from pathlib import Path

import lirpa
import numpy as np
import torch
from torch import nn

import propc
from propc.compiler.system import Models

# Each is `skip @ [a, b] + weights @ relu(inner @ [a, b])`.
ENCODINGS = {
    "a + relu(b - a)": ([1, 0], [[-1, 1]], [1]),
    "(a + b + relu(a - b) + relu(b - a)) / 2": ([0.5, 0.5], [[1, -1], [-1, 1]], [0.5, 0.5]),
    "relu(a) - relu(-a) + relu(b - a)": ([0, 0], [[1, 0], [-1, 0], [-1, 1]], [1, -1, 1]),
    "the same for a + b, with both relu(a - b) and relu(b - a)": (
        [0, 0],
        [[1, 1], [-1, -1], [1, -1], [-1, 1]],
        [0.5, -0.5, 0.5, 0.5],
    ),
}


def linear(weight, bias=None) -> nn.Linear:
    layer = nn.Linear(*np.shape(weight)[::-1])
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    layer.bias.data = torch.zeros(len(weight)) if bias is None else torch.tensor(bias, dtype=torch.float32)
    return layer


class Maxima(nn.Module):
    def __init__(self, pairs: int, encoding) -> None:
        super().__init__()
        self.skip, self.inner, self.outer = (linear(np.kron(np.eye(pairs), part)) for part in encoding)

    def forward(self, values):
        return self.skip(values) + self.outer(self.inner(values).relu())


def main(folder: Path) -> None:
    spec = propc.load(folder / "vnnlib" / "prop_3.vnnlib")
    arrays = spec.matrices()
    step = (arrays["upper"] - arrays["lower"]) / 4
    lower = torch.tensor(arrays["lower"] + step * list(itertools.product(range(4), repeat=5)), dtype=torch.float32)
    upper = lower + torch.tensor(step, dtype=torch.float32)
    for name, encoding in ENCODINGS.items():
        bounds = []
        for net in ("1_1", "1_2", "1_3", "2_1", "2_2"):
            models = Models(spec.compiled, folder / "onnx" / f"ACASXU_run2a_{net}_batch_2000.onnx")
            layers = models.system(spec.compiled.properties[0].signature).layers
            layers = layers.followed_by(None, arrays["C_y"], arrays["d"]).layers
            modules = [module for layer in layers for module in (linear(layer.weight, layer.bias), nn.ReLU())][:-1]
            model = nn.Sequential(*modules, Maxima(2, encoding), Maxima(1, encoding))
            bounds.append(lirpa.bounded(model, lower[:1])(lower, upper, "CROWN").detach())
        found = torch.cat(bounds)
        print(f"{name:58} {(found > 0).float().mean():6.1%} proved, mean bound {found.mean():.5f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
