"""The inputs, jobs and tables of all.py."""
