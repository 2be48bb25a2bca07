"""The trace file: every branch of every thread, in chunks. docs/traces.md describes it."""
