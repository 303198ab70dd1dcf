"""The model of a nonlinear problem: its solved snapshots, its router, and their training."""
