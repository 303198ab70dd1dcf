"""Batches of nonlinear systems: Newton's steps, cheaper ones, and the order that makes them few."""
