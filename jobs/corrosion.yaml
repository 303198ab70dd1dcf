# An inverse problem: the corrosion inside a pipe, from noisy voltages outside it.
problem:
  name: corrosion
  grid: 64
  options:
    radius: 0.7
    noise: 0.002

data:
  samples: 8000
  seed: 0

mixture:
  leaves: 16
  expert: coefficient
  options: {rank: 16, output_rank: 16, width: 32}
  steps: 800
