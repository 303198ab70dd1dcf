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
  expert: coefficient
  options: {rank: 10, output_rank: 14, width: 32}
  steps: 1200
  learning_rate: 0.03
