"""Torch modules as users write them."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

import propc
from propc.compiler.torch_model import TorchModel

NOTES = []  # For a module that keeps state in another file.


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def dense(*sizes):
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def norm(kind, channels):
    layer = kind(channels)
    for tensor in (layer.weight.data, layer.bias.data, layer.running_mean):
        tensor.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def _dynamics(self, x):
    force = self.net(x).clamp(-0.1, 0.2)
    after = torch.zeros(len(x), 3, dtype=x.dtype, device=x.device)
    after[:, 0] = x[:, 0] + 0.1 * x[:, 1]
    after[:, 1:] = x @ torch.tensor([[1.0, 0.5], [0.0, 2.0]], dtype=x.dtype, device=x.device)
    after[:, 2] -= force[:, 0] / 2
    return after


def _in_place(self, x):
    hidden = self.a(x)
    view = hidden[:, 1:3]
    hidden += 0.25
    view.mul_(self.gain).relu_()
    return torch.cat([hidden, 1 - view.flip(1), x.abs()], 1)


def _residual(self, x):
    hidden = self.a(x).relu()
    return self.c(functional.avg_pool2d((hidden + self.n(self.b(hidden))).relu(), 2).flatten(1))


def _extremes(self, x):
    hidden = self.a(x)
    return torch.stack([hidden.amax(1), torch.minimum(hidden[:, 0], x[:, 1]), hidden.mean(1), hidden.min(1).values], 1)


def _selections(self, x):
    hidden = torch.where(torch.tensor([True, False, True], device=x.device), self.a(x), torch.tensor(0))
    out = torch.empty(len(x), 4, dtype=x.dtype, device=x.device)
    out[:, :3], out[:, 3] = hidden.clamp(-1e6, torch.finfo(torch.float32).max), torch.tensor(1)
    return out


MODULES = {
    "selections": lambda: (Function(_selections, a=dense(2, 5, 3)), (2,)),
    "dense": lambda: (dense(3, 8, 8, 2), (3,)),
    "linear": lambda: (nn.Sequential(nn.Linear(3, 4, bias=False), nn.Linear(4, 2)), (3,)),
    "batch norm": lambda: (
        nn.Sequential(nn.Linear(3, 6), norm(nn.BatchNorm1d, 6), nn.ReLU(True), nn.Dropout(), dense(6, 5, 2)),
        (3,),
    ),
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(2, 4, 3, 2, 1),
            nn.ReLU(),
            nn.Conv2d(4, 2, (2, 1), dilation=2, groups=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(6, 2),
        ),
        (2, 6, 5),
    ),
    "one dimension": lambda: (
        nn.Sequential(nn.Conv1d(1, 3, 3, 2, 1, padding_mode="reflect"), nn.LeakyReLU(0.2), nn.Linear(3, 2)),
        (1, 6),
    ),
    "pooling": lambda: (
        nn.Sequential(
            nn.Conv2d(1, 2, 3, padding="same"),
            nn.MaxPool2d(3, 2, 1),
            nn.ReLU6(),
            nn.AvgPool2d(2, 1, 1, count_include_pad=False),
            nn.AdaptiveAvgPool2d(2),
        ),
        (1, 5, 5),
    ),
    "residual": lambda: (
        Function(
            _residual,
            a=nn.Conv2d(1, 2, 3, padding=1),
            b=nn.Conv2d(2, 2, 1),
            n=norm(nn.BatchNorm2d, 2),
            c=nn.Linear(8, 2),
        ),
        (1, 4, 4),
    ),
    "dynamics": lambda: (Function(_dynamics, net=dense(2, 6, 1)), (2,)),
    "in place": lambda: (Function(_in_place, a=nn.Linear(2, 4), gain=nn.Parameter(torch.tensor([2.0, -1.0]))), (2,)),
    "extremes": lambda: (Function(_extremes, a=dense(2, 5, 3)), (2,)),
    "derived weights": lambda: (
        Function(
            lambda self, x: (functional.softplus(self.w) @ self.a(x).relu().T).T,
            a=nn.utils.parametrizations.weight_norm(nn.Linear(2, 4)),
            w=nn.Parameter(torch.randn(2, 4)),
        ),
        (2,),
    ),
}


def build(name, seed=0):
    torch.manual_seed(seed)
    module, shape = MODULES[name]()
    return module.double(), shape


def capture(module, *shapes):
    """With a batch axis before each of the `shapes`, which default to one vector of two."""
    return TorchModel(module, [tuple((1, *shape) for shape in shapes or [(2,)])])


def average():
    """The mean of two inputs, so at most 1 on the unit square."""
    layer = nn.Linear(2, 1)
    layer.weight.data.fill_(0.5)
    layer.bias.data.zero_()
    return layer


def bump(x):
    """5 where the first input is 0.3, and 0 at the middle and the corners of the unit square."""
    return 100 * torch.relu(0.05 - (x[:, :1] - 0.3).abs())


def average_plus(term, **parts):
    return Function(lambda self, x: self.average(x) + term(self, x), average=average(), **parts)


def at_most(limit):
    """A spec for a module from the unit square to one output."""
    return propc.PropertySpec("p", propc.Outputs()[0] <= limit, propc.Box([0, 0], [1, 1]))


def is_certified(module, limit):
    return propc.certify(at_most(limit), module, attack=False, timeout=60).certified
