# cython: boundscheck=False
"""The time-stamp counter: the clock that threads stamp their logs with."""

from cython.cimports.brstack.engines.software.x86_64.intrinsics import read_tsc


def read_ticks() -> int:
    return read_tsc()
