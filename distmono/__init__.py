"""distmono."""
