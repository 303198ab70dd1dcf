"""Reduced models of a family in time: a root basis, leaves inside it, and their estimates."""
