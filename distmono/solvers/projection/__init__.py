"""Projection on a reduced basis, whether a model stores it or a solve learns it as it goes."""
