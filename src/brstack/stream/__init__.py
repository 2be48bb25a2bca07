"""Runs in, runs out."""
