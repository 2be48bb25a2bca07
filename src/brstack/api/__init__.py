"""The Python API: one function for each command, which `cli` calls too."""
