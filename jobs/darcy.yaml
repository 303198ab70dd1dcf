# Darcy flow through a medium of two materials.
problem:
  name: darcy
  grid: [33, 33]
  options:
    values: [3, 12]

data:
  samples: 4000
  seed: 0

# For instant answers. `leaves` is an upper limit: a split stays only where it helps.
mixture:
  leaves: 4
  expert: coefficient
  steps: 700

# For verified answers: a neural corrector, and the router that chooses between it and these.
hybrid:
  classical: [jacobi, gauss-seidel]

benchmark:
  systems: 64
  steps: 80
