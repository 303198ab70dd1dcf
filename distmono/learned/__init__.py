"""Accelerators, which are the learned things that help a solve, and the verdicts on them."""
