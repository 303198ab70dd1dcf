"""Whether learning pays in wall time, for a suite of families."""
