"""Geometric multigrid for definite stencils, on any grid.

Each level halves one axis, so one set of rules serves every dimension, size and boundary:

- Of each pair of unknowns the second is kept. The first is interpolated from its neighbours in
  proportion to its two conductances, which follows jumps in the coefficient.
- The coarse matrix is a stencil again. Along the axis conductances join in series, and across it
  in parallel. Where neighbouring lines interpolate differently, the energy that this costs is
  added to the series term, as a Galerkin product would add it.
- Only strongly coupled axes are halved, which deals with stretched cells. Smoothing comes once
  for each round of them, by two Chebyshev sweeps before and two after.

`plan` lists the levels. `reference` is the method in torch, for any device, and `compiled` is the
same for the CPU, on the kernels of `layout`, `coarsen`, `cycle` and `conjugate`.
"""
