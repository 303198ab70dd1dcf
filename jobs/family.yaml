# The demo: a finite-element membrane with two inclusions, driven through its resonances.
# For your own matrices, use `name: family`, as docs/payoff.md shows.
problem:
  name: membrane
  options: {frequencies: [4, 13], stiffness: [1, 3]}

coarse:
  rtol: 1.0e-6

# The response at a million pairs of parameters, each verified to `rtol`.
sweep:
  points: {frequency: 2000, stiffness: 500}

benchmark:
  systems: 128
  tolerances: [1.0e-6]
