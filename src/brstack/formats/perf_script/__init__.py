"""The text that `perf script` prints, as an input."""
