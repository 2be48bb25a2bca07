"""What brstack knows of each processor: its names, system calls and branch instructions."""
