"""The code cache: copies of a program's blocks that log each taken branch."""
