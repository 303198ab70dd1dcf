"""The effective tensor of a periodic medium, from its cell problems."""

from functools import reduce

import torch

from distmono.problems.grid_system import GridSystem
from distmono.solvers import Solution, Solver
from distmono.solvers.placement import placed
from distmono.solvers.request import check_options
from distmono.solvers.solution import Origin, combined, solution_of


def homogenise(system: GridSystem, rtol: float) -> Solution:
    """Solve the cell problems, and return a `Solution` whose `u` holds the effective tensors.

    `u` is (samples, axes, axes), and the convergence record covers the cell problems of every axis.
    The tensors are taken from the energy, which is stationary in the cell problems' solutions. So
    their error is of second order in `rtol`, and their gradients need no further solve.
    """
    check_options(rtol)
    system = placed(system)
    matrix, solver, records, drops = system.matrix, Solver(system), [], []
    axes = system.grid.ndim
    solver.expected_solves = axes
    for axis, h in enumerate(system.grid.spacing):
        load = matrix.project(
            h * matrix.faces[axis].detach().diff(dim=axis + 1).expand_as(system.f)
        )
        corrector, record = solver.solve_unknowns(load, rtol)
        records.append(record)
        # The rise of `x + corrector` over the face before each point, along each axis in turn.
        rises = [corrector - corrector.roll(1, other + 1) for other in range(axes)]
        rises[axis] = rises[axis] + h
        drops.append(torch.stack(rises, 1).flatten(1))
    faces = [
        face.narrow(dim, 0, n).expand_as(system.f)
        for dim, (face, n) in enumerate(zip(matrix.faces, matrix.shape, strict=True), 1)
    ]
    rise = torch.stack(drops, 1)
    tensors = (rise * torch.stack(faces, 1).flatten(1)[:, None]) @ rise.mT / matrix.size
    return solution_of(reduce(combined, records), Origin(system, tensors, None))
