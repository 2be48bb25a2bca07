"""Readers and writers, one package per file format."""
