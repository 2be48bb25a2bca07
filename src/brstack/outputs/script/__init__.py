"""Prints samples as `perf script` does."""
