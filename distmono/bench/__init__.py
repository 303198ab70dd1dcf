"""Benchmark suites and their reports, as plain functions."""
