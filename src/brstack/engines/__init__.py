"""Ways to record a program's branches."""
