"""What every other package uses: errors, settings, users' arrays, grids, timing and runners."""
