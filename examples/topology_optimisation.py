"""Lay out a given amount of a good conductor so that a heated plate stays as cool as it can.

The matrix is a torch sparse tensor, so each element's conductivity gets a gradient. The design
follows the SIMP method, with a density filter and the optimality criterion.
"""

import matplotlib.pyplot as plt
import torch
from torch.nn.functional import avg_pool2d

import distmono as dm

cells, share, contrast = 48, 0.3, 1e3
nodes = torch.arange((cells + 1) ** 2).view(cells + 1, cells + 1)
corners = torch.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1)
element = torch.tensor([[4, -1, -2, -1], [-1, 4, -1, -2], [-2, -1, 4, -1], [-1, -2, -1, 4]])
element = element.double() / 6  # a bilinear square's stiffness
rows, columns = torch.broadcast_tensors(corners[..., :, None], corners[..., None, :])

# The plate is heated evenly, and cooled through the middle of one side.
sink = nodes[cells // 2 - 3 : cells // 2 + 4, 0]
places = torch.cat([torch.stack([rows.flatten(), columns.flatten()]), sink.expand(2, -1)], 1)
cooling = torch.ones(len(sink), dtype=torch.float64)
heat = torch.full((nodes.numel(),), 1 / nodes.numel(), dtype=torch.float64)


def filtered(design):
    return avg_pool2d(design[None], 3, stride=1, padding=1, count_include_pad=False)[0]


def mean_temperature(design):
    conductivity = 1 / contrast + (1 - 1 / contrast) * filtered(design) ** 3
    entries = torch.cat([(conductivity[..., None, None] * element).flatten(), cooling])
    matrix = torch.sparse_coo_tensor(places, entries, check_invariants=True)  # Duplicates add up.
    return dm.solve(dm.System(matrix, heat)).u.mean()


def improved(design, gain):
    """Move the conductor to where its `gain` is above a price that keeps the amount the same."""
    low, high = 0.0, float(gain.max()) * 100
    for _ in range(50):
        price = (low + high) / 2
        new = (design * (gain / price).sqrt()).clamp(design - 0.2, design + 0.2).clamp(1e-3, 1)
        low, high = (price, high) if new.mean() > share else (low, price)
    return new


design, temperatures = torch.full((cells, cells), share, dtype=torch.float64), []
for _ in range(40):
    temperature = mean_temperature(design.requires_grad_())
    temperature.backward()
    temperatures.append(temperature.item())
    design = improved(design.detach(), (-design.grad).clamp(min=0))
print(f"The mean temperature fell from {temperatures[0]:.3g} to {temperatures[-1]:.3g}.")

figure, (layout, progress) = plt.subplots(1, 2, figsize=(7.6, 3.4), layout="constrained")
layout.imshow(filtered(design).numpy(), cmap="Greys", vmin=0, vmax=1)
layout.set(title="The conductor", xticks=[], yticks=[])
progress.plot(temperatures)
progress.set(xlabel="step", ylabel="mean temperature")
figure.savefig("topology_optimisation.png", dpi=110)
