"""Sweep a finite-element membrane through its resonances, for a hundred designs, with a model.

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

family = dm.Family(
    matrices,
    f,
    parameters={"frequency": (1, 8), "stiffness": (1, 2)},
    formulas=[1, "stiffness", "0.2j * frequency - frequency**2"],
    outputs=f[None],  # the displacement under the load
)
model = dm.fit_coarse(family, rtol=1e-6, leaves=16, samples=4096)

# Only the output is formed, but each sample's residual is still checked.
frequency, stiffness = np.meshgrid(np.linspace(1, 8, 400), np.linspace(1, 2, 100))
system = family.system(frequency=frequency, stiffness=stiffness)
solution = dm.solve(system, model=model, rtol=1e-6, field=False)
response = abs(solution.outputs).reshape(frequency.shape)
print(solution)

figure, (curves, chart) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for row in (0, -1):
    curves.semilogy(frequency[row], response[row], label=f"stiffness {stiffness[row, 0]:g}")
curves.set(xlabel="angular frequency", ylabel="response under the load")
curves.legend()
figure.colorbar(chart.pcolormesh(frequency, stiffness, response, norm="log"), label="response")
chart.set(xlabel="angular frequency", ylabel="stiffness of the right half")
figure.savefig("frequency_sweep.png", dpi=110)
