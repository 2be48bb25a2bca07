"""The trace file: every branch of every thread, in chunks. docs/formats.md describes it."""
