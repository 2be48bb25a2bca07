"""Rebuilds what a complete trace executed: its instructions, call stacks and layers."""
