"""Recover an aquifer's permeability from the heads that nine pumping tests leave at 64 sensors.

`solve` is differentiable, so any torch optimiser can fit the medium. A gradient is one solve.
"""

import matplotlib.pyplot as plt
import torch

import distmono as dm

grid = dm.Grid((33, 33), "dirichlet")
aquifer = dm.Darcy(grid)
x, y = grid.coordinates().unbind(-1)


def bump(x0, y0, radius):
    return torch.exp(-((x - x0) ** 2 + (y - y0) ** 2) / radius**2)


places = (0.25, 0.5, 0.75)
pumping = torch.stack([100 * bump(x0, y0, 0.05) for x0 in places for y0 in places])


def readings(log_permeability):
    """The heads at the sensors, (tests, 8, 8). The nine tests share one matrix."""
    heads = dm.solve(aquifer.system(a=log_permeability.exp(), f=pumping)).u
    return heads[:, 2::4, 2::4]


truth = 1.5 * bump(0.35, 0.6, 0.18) - 1.2 * bump(0.7, 0.3, 0.15)
exact = readings(truth)
noise = 0.01 * exact.std()
measured = exact + noise * torch.randn(exact.shape, generator=torch.Generator().manual_seed(0))

estimate = torch.zeros_like(truth, requires_grad=True)
optimiser = torch.optim.LBFGS([estimate], max_iter=60, line_search_fn="strong_wolfe")


def loss():
    optimiser.zero_grad()
    misfit = ((readings(estimate) - measured) / noise).square().sum()
    roughness = estimate.diff(dim=0).square().sum() + estimate.diff(dim=1).square().sum()
    total = misfit + 100 * roughness
    total.backward()
    return total


optimiser.step(loss)
found = estimate.detach()
error = float((found - truth).norm() / truth.norm())
print(f"The recovered log permeability is {error:.0%} off.")

figure, panels = plt.subplots(1, 2, figsize=(7.6, 3.4), layout="constrained")
for panel, field, title in zip(panels, (truth, found), ("True", "Recovered"), strict=True):
    image = panel.pcolormesh(
        x.numpy(), y.numpy(), field.numpy(), vmin=-1.5, vmax=1.5, cmap="RdBu_r"
    )
    panel.plot(x[2::4, 2::4], y[2::4, 2::4], "k.", markersize=2)
    panel.set(title=title, aspect="equal")
figure.colorbar(image, ax=panels, label="log permeability")
figure.savefig("inverse_problem.png", dpi=110)
