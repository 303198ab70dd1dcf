"""Heat in 144 plates that conduct better when hot and differ in shape, with a model and a gradient.

The equation is -div((1 + a u) grad u) = 10 in an ellipse, with u = 0 on its rim. One mesh is
stretched to each ellipse. Needs scikit-fem, and writes nonlinear_heat.png.
"""

import matplotlib.pyplot as plt
import numpy as np
import skfem
import torch
from skfem.helpers import dot, grad

import distmono as dm

disc = skfem.MeshTri.init_circle(3)
inside = disc.interior_nodes()
calls = {"residual": 0, "jacobian": 0}


@skfem.LinearForm
def balance(v, w):
    return (1 + w.a * w.u) * dot(grad(w.u), grad(v)) - 10 * v


@skfem.BilinearForm
def tangent(du, v, w):
    return dot((1 + w.a * w.u) * grad(du) + w.a * du * grad(w.u), grad(v))


def assembled(form, u, p):
    """Assemble on the ellipse of area pi whose axes have the ratio `aspect`."""
    mesh = disc.scaled([p["aspect"] ** 0.5, p["aspect"] ** -0.5])
    basis = skfem.Basis(mesh, skfem.ElementTriP1())
    whole = basis.zeros()
    whole[inside] = u
    return form.assemble(basis, u=whole, a=p["a"])


def residual(u, p):
    calls["residual"] += 1
    return assembled(balance, u, p)[inside]


def jacobian(u, p):
    calls["jacobian"] += 1
    return assembled(tangent, u, p)[inside][:, inside]


centre = np.linalg.norm(disc.p[:, inside], axis=0) == 0
ranges = {"a": (0.1, 2), "aspect": (1, 4)}
problem = dm.Nonlinear(residual, jacobian, np.zeros(len(inside)), ranges, outputs=centre)

# A sweep needs no model. Only the temperature at the centre is kept.
a, aspect = np.meshgrid(np.linspace(0.1, 2, 12), np.linspace(1, 4, 12))
solution = dm.solve(problem.system(a=a, aspect=aspect), field=False)
hottest = solution.outputs.reshape(a.shape)
jacobians = calls["jacobian"]
print(f"{a.size} systems took {calls['residual']} residuals and {jacobians} Jacobians")

# A model answers at once, with none of the code above.
model = dm.fit_coarse(problem, samples=48)
predicted = model.predict({"a": a, "aspect": aspect}, field=False).reshape(a.shape)
print(f"its predictions are off by at most {abs(predicted / hottest - 1).max():.1e}")

# How fast does stretching cool the centre?
stretch = torch.tensor(2.0, requires_grad=True)
dm.solve(problem.system(a=1, aspect=stretch), model=model).outputs.sum().backward()
print(f"at a = 1 and an aspect of 2, the derivative by the aspect is {stretch.grad:.4f}")

figure, panel = plt.subplots(layout="constrained")
figure.colorbar(panel.contourf(a, aspect, hottest, 20), label="temperature at the centre")
panel.set(xlabel="a, the rise of conductivity with temperature", ylabel="aspect ratio")
figure.savefig("nonlinear_heat.png", dpi=150)
