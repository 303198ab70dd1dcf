"""Reduced bases: a tree assigns each system to a leaf, whose basis gives a Galerkin solution."""
