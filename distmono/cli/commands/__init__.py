"""The commands of `distmono`, one module for each."""
