"""Follows the program with ptrace, and serves the threads that run in the code cache."""
