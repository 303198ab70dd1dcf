"""Whether learning pays in wall time: for one model, and for a suite of families."""

from distmono.benchmarks.payoff.verdicts import TEST_SEED, VALIDATION_SEED, show, verdict

__all__ = ["TEST_SEED", "VALIDATION_SEED", "show", "verdict"]
