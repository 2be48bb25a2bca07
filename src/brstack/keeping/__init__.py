"""Keeps, while recording, what will be needed to name the code: binaries and runtimes' maps."""
