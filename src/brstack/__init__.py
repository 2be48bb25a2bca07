"""perf's branch-stack sampling, on any Linux machine."""
