"""Trains a controller so that a box of states is invariant, and plots runs to `closed_loop.png`.

The property is about the next state, which fixed dynamics compute from the state and the limited force.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from propc import And, Box, Outputs, PropertyModelWrapper, PropertySpec


class ClosedLoop(nn.Module):
    """Two slightly unstable modes, each with its own force."""

    def __init__(self, controller: nn.Module) -> None:
        super().__init__()
        self.controller = controller
        self.register_buffer("drift", torch.tensor([[1.02, 0.1], [-0.1, 1.02]]))

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        return state @ self.drift.T + 0.3 * self.controller(state).clamp(-1, 1)


torch.manual_seed(0)
controller, after = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)), Outputs()
loop = ClosedLoop(controller)
stays = And(*(And(after[i] >= -1, after[i] <= 1) for i in range(2)))
states = torch.rand(512, 2) * 2 - 1

wrapper = PropertyModelWrapper(
    controller,
    (2,),
    [PropertySpec("invariant", stays, [Box([-1, -1], [1, 1])])],
    nn.MSELoss(),
    num_epochs=40,
    verification_model=loop,
    training_method="CROWN",
    margin=0.01,
    property_weight=5.0,
    refinement=True,
    lr=3e-3,
)
# The task prefers forces that are too gentle to hold the corners.
wrapper.train_model(DataLoader(TensorDataset(states, -0.2 * states), batch_size=32, shuffle=True))
report = wrapper.certify_properties(complete=True)
print(f"the box is invariant: {report['certified']}")

runs = [torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 2)]
with torch.no_grad():
    for _ in range(40):
        runs.append(loop(runs[-1]))
figure, axes = plt.subplots(figsize=(5, 5), layout="constrained")
axes.fill([-1, 1, 1, -1], [-1, -1, 1, 1], color="tab:green", alpha=0.15)
axes.plot(*torch.stack(runs).unbind(2), ".-", markersize=3)
axes.set(xlabel="state[0]", ylabel="state[1]", title="No run leaves the box")
figure.savefig("closed_loop.png")
