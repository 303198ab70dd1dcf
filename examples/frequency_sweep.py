"""Sweep a finite-element membrane through its resonances, for twenty designs, with a model.

The matrix is K_left + stiffness K_right + (i damping w - w^2) M: fixed terms with changing weights,
which is a `Family`. It needs `pip install scikit-fem`, but any code's SciPy matrices would do.
"""

import matplotlib.pyplot as plt
import numpy as np
import skfem
from skfem.models.poisson import laplace, mass

import distmono as dm

basis = skfem.Basis(skfem.MeshTri.init_circle(3), skfem.ElementTriP2())
free = basis.complement_dofs(basis.get_dofs())  # The rim is clamped.
left, right = (basis.with_elements(lambda x, s=s: s * x[0] > 0) for s in (-1, 1))
parts = laplace.assemble(left), laplace.assemble(right), mass.assemble(basis)
matrices = [part[free][:, free] for part in parts]
push = skfem.LinearForm(lambda v, w: v * np.exp(-50 * ((w.x[0] - 0.3) ** 2 + w.x[1] ** 2)))
f = push.assemble(basis)[free]


def weights(frequency, stiffness):
    inertia = 0.2j * frequency - frequency**2
    return np.stack(np.broadcast_arrays(1, stiffness, inertia), axis=-1).reshape(-1, 3)


# Fit once, on weights like those to come.
typical = np.random.default_rng(0).uniform([1, 1], [8, 2], (512, 2))
family = dm.Family(matrices, f, weights=weights(*typical.T))
model = dm.fit_coarse(family, rtol=1e-6, leaves=4, samples=512)

# The model only helps: each answer's residual is still checked against the whole matrix.
frequency, stiffness = np.meshgrid(np.linspace(1, 8, 150), np.linspace(1, 2, 20))
solution = dm.solve(family.system(weights=weights(frequency, stiffness)), model=model, rtol=1e-6)
response = abs(f @ solution.u).reshape(frequency.shape)
print(solution)

figure, (curves, chart) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for row in (0, -1):
    curves.semilogy(frequency[row], response[row], label=f"stiffness {stiffness[row, 0]:g}")
curves.set(xlabel="angular frequency", ylabel="response under the load")
curves.legend()
figure.colorbar(chart.pcolormesh(frequency, stiffness, response, norm="log"), label="response")
chart.set(xlabel="angular frequency", ylabel="stiffness of the right half")
figure.savefig("frequency_sweep.png", dpi=110)
