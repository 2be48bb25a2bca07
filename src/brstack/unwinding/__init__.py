"""Finds an x86-64 thread's call stack from its registers and memory, with no frame pointers."""
