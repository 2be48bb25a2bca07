# cython: boundscheck=False
"""Spots mangled names that a demangler would never finish.

A name can refer to its own earlier parts, so 400 bytes can stand for terabytes. The libraries
cannot be interrupted, so the rare name that might do that is first tried in another process.
"""

import contextlib
import os
from collections.abc import Callable

import cython

SURELY_SAFE, _LONGEST = 128, 1 << 14
_MOST_GROWTH = _LONGEST_RESULT = 1 << 20
_SECONDS = 0.05
# How much one expansion of a parameter pack is taken to add.
_PACK_GROWTH = 16


def is_bomb(name: bytes, demangle: Callable[[bytes], bytes | None]) -> bool:
    if len(name) <= SURELY_SAFE:
        return False
    if len(name) > _LONGEST:
        return True
    growth = _PACK_GROWTH ** name.count(b"Dp")
    # Every reference ends with an underscore, and at most doubles the size.
    if growth << name.count(b"_") <= _MOST_GROWTH:
        return False
    # Each use of a part can at most add all that came before that part's first use.
    for uses in _references(name).values():
        growth *= uses + 1
    return growth > _MOST_GROWTH and not _finishes(name, demangle)


@cython.cfunc
def _references(name: bytes) -> dict[bytes, int]:
    """How often each is used: in C++ `[ST][0-9A-Z]*_`, and in Rust `B[0-9A-Za-z]*_`."""
    is_rust: cython.bint = name.startswith(b"_R")
    text = cython.cast(cython.p_char, name)
    uses: dict[bytes, int] = {}
    start: cython.Py_ssize_t = -1
    at: cython.Py_ssize_t
    for at in range(len(name)):
        letter: cython.char = text[at]
        if start < 0:
            start = at if (letter == ord("B") if is_rust else letter in b"ST") else -1
        elif letter == ord("_"):
            reference, start = name[start : at + 1], -1
            uses[reference] = uses.get(reference, 0) + 1
        elif not (
            ord("0") <= letter <= ord("9")
            or ord("A") <= letter <= ord("Z")
            or (is_rust and ord("a") <= letter <= ord("z"))
        ):
            start = -1
    return uses


def _finishes(name: bytes, demangle: Callable[[bytes], bytes | None]) -> bool:
    import signal

    demangle(name[:2])  # loads the library, once and outside the time allowed
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            if len(demangle(name) or b"") <= _LONGEST_RESULT:
                os.write(writing, b"1")
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as answer:
        reply = answer.read(1)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return bool(reply)
