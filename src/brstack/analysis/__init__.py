"""Counts and structure drawn from runs."""
