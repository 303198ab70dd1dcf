"""The classical correctors, one method a file."""
