"""The suites of `distmono bench`, one module for each."""
