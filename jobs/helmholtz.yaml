# A family with two parameters, on which learning makes verified solves faster.
problem:
  name: helmholtz
  grid: [65, 65]
  boundary: absorbing
  options:
    wavenumber: 25
    parameters: 2

coarse:
  leaves: 16
  rank: 80
  samples: 1536
