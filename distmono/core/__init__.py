"""What every other package uses: errors, settings, users' arrays, grids, devices and limits."""
