# The demo: a finite-element membrane with two inclusions, driven through its resonances.
# For your own matrices, use `name: family`, as docs/payoff.md shows.
problem:
  name: membrane

# `leaves` is an upper limit: a split stays only where it makes solves to `rtol` cheaper.
coarse:
  leaves: 16
  rtol: 1.0e-6
