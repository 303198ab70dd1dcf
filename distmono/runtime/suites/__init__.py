"""The benchmarks of Ray itself at work, which is why they are not in `benchmarks`."""
