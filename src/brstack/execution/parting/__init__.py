"""Finds where two traces of a program first go different ways."""
