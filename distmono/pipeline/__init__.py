"""The stages of training, as plain functions that take a `work.Runner`."""
