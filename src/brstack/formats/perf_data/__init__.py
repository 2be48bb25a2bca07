"""perf's own file format, in file and pipe mode."""
