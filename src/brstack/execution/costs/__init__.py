"""Sums a whole trace: how often each instruction ran, and what the calls from each site cost."""
