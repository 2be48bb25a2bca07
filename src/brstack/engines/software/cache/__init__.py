"""The code cache, and the memory through which a process and the supervisor share it."""
