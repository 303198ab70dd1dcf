"""Whether learning pays in wall time: for one model, and for a suite of families."""

from distmono.bench.payoff.verdicts import TEST_SEED, VALIDATION_SEED, show, verdict
