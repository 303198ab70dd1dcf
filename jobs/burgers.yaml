# Viscous Burgers flow. Its moving fronts are where a mixture gains most over one expert.
problem:
  name: burgers
  grid: 128
  options:
    viscosity: 0.01
    time: 0.5

data:
  samples: 16000
  seed: 0

mixture:
  leaves: 16
