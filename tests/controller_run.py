"""The controller of the docs. As a script, it trains with checkpoints and kills itself partway."""

import os
import signal
import sys

import torch
from modules import dense
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from propc import And, Box, Outputs, PropertyModelWrapper, PropertySpec

Y = Outputs()
BOUNDED = PropertySpec("bounded", And(Y[0] >= -0.1, Y[0] <= 0.1, Y[1] >= -0.1, Y[1] <= 0.1), [Box([-1, -1], [1, 1])])
SETTINGS = {
    "num_epochs": 50,
    "property_weight": 20.0,
    "margin": 1e-3,
    "warm_up_epochs": 5,
    "weight_ramp_epochs": 20,
    "property_batch_size": 8,
    "refinement": True,
    "max_cells": 128,
    "max_depth": 8,
    "progress": False,
}
SHORT = {"num_epochs": 6, "warm_up_epochs": 1, "weight_ramp_epochs": 1}


def controller(seed=0, spec=BOUNDED, model=None, **options):
    torch.manual_seed(seed)
    model, states = model or dense(2, 32, 2), torch.rand(256, 2) * 2 - 1
    wrapper = PropertyModelWrapper(model, (2,), [spec], nn.MSELoss(), **SETTINGS | options)
    return wrapper, DataLoader(TensorDataset(states, -0.05 * states), 32, shuffle=True)


if __name__ == "__main__":
    wrapper, loader = controller(**SHORT, checkpoint_save_path=sys.argv[1], checkpoint_save_interval=2)
    wrapper.model.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if wrapper.epoch == 5 else None)
    wrapper.train_model(loader)
