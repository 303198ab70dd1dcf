"""One module a suite of `distmono bench`."""
