"""Decides when threads run in the code cache, and turns their logs into samples or a trace."""
