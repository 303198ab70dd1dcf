# The demo: a finite-element membrane with two inclusions, driven through its resonances.
# For your own matrices, use `name: family`, as docs/payoff.md shows.
problem:
  name: membrane

# `leaves` and `rank` are upper limits: more stays only where it makes solves to `rtol` cheaper.
coarse:
  leaves: 16
  rank: 85
  rtol: 1.0e-6

benchmark:
  systems: 512
  tolerances: [1.0e-3, 1.0e-6]
