"""Trains a controller whose actions provably stay within 0.1, and plots its training to `controller.png`."""

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from propc import And, Box, Outputs, PropertyModelWrapper, PropertySpec

torch.manual_seed(0)
model, y = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)), Outputs()
bounded = PropertySpec(
    "bounded_actions", And(y[0] >= -0.1, y[0] <= 0.1, y[1] >= -0.1, y[1] <= 0.1), [Box([-1, -1], [1, 1])]
)
states = torch.rand(256, 2) * 2 - 1

wrapper = PropertyModelWrapper(
    model,
    input_shape=(2,),
    properties=[bounded],
    task_loss=nn.MSELoss(),
    num_epochs=50,
    training_method="CROWN-IBP",
    property_weight=20.0,
    margin=1e-3,
    warm_up_epochs=5,
    weight_ramp_epochs=20,
    property_batch_size=8,
    refinement=True,
    max_cells=128,
    max_depth=8,
)
wrapper.train_model(DataLoader(TensorDataset(states, -0.05 * states), batch_size=32, shuffle=True))
report = wrapper.certify_properties(method="CROWN")
print(f"certified by CROWN: {report['certified']}, on {report['total_boxes']} cells")
print(f"certified with the search: {wrapper.certify_properties(complete=True, timeout=300)['certified']}")

figure, (curve, cells) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
bounded_epochs = [entry for entry in wrapper.history if entry["phase"] != "warm-up"]
curve.plot([entry["epoch"] for entry in bounded_epochs], [entry["minimum_lower_bound"] for entry in bounded_epochs])
curve.axhline(0, color="grey", linewidth=0.8)
curve.set(xlabel="epoch", ylabel="lowest bound on a margin", title="Certified once above zero")
for cell in report["cells"]:
    (left, bottom), (right, top) = cell["lower"], cell["upper"]
    colour = "tab:green" if cell["outcome"] == "certified" else "tab:red"
    cells.fill([left, right, right, left], [bottom, bottom, top, top], facecolor=colour, edgecolor="white")
cells.set(xlabel="x[0]", ylabel="x[1]", title="Cells (green: certified)")
figure.savefig("controller.png")
