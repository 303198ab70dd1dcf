"""How well does a porous solid conduct, as its pores take more of the room?

Each microstructure is an image of solid and pore. To use a scan of your own, replace `solid` with
`tifffile.imread("scan.tif")[None] > 0`, and give the grid its shape.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter

import distmono as dm

SOLID, PORE = 1.0, 0.02  # conductivities

grid = dm.Grid((96, 96), "periodic")
fractions = np.linspace(0.05, 0.95, 60)
noise = np.random.default_rng(0).standard_normal((len(fractions), *grid.shape))
smooth = gaussian_filter(noise, sigma=(0, 2, 2), mode="wrap")
solid = np.array([s < np.quantile(s, share) for s, share in zip(smooth, fractions, strict=True)])

material = dm.Darcy(grid, values=(PORE, SOLID), mean="harmonic")
tensors = material.effective(solid)  # (microstructures, 2, 2)
conductivity = np.trace(tensors, axis1=1, axis2=2) / 2

# Wiener's bounds are the conductivities of layers across the flow and along it.
across = 1 / (fractions / SOLID + (1 - fractions) / PORE)
along = fractions * SOLID + (1 - fractions) * PORE
half = len(fractions) // 2
print(f"At {fractions[half]:.0%} solid the conductivity is {conductivity[half]:.3f}.")
print(f"Keller and Dykhne's formula gives {np.sqrt(SOLID * PORE):.3f} for equal shares.")

figure, (image, curve) = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
image.imshow(solid[half].T, cmap="gray_r", origin="lower")
image.set(title=f"{fractions[half]:.0%} solid", xticks=[], yticks=[])
curve.fill_between(fractions, across, along, color="0.9", label="Wiener's bounds")
curve.semilogy(fractions, conductivity, ".", label="computed")
curve.set(xlabel="share of solid", ylabel="effective conductivity")
curve.legend()
figure.savefig("effective_conductivity.png", dpi=110)
