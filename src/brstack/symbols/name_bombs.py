"""Spots mangled names that a demangler would never finish.

A name can refer to its own earlier parts, so 400 bytes can stand for terabytes. The libraries
cannot be interrupted, so the rare name that might do that is first tried in another process.
"""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable

SURELY_SAFE, _LONGEST = 128, 1 << 14
_MOST_GROWTH = _LONGEST_RESULT = 1 << 20
_SECONDS = 0.05
_CPP_REFERENCE = rb"[ST][0-9A-Z]*_"
_RUST_REFERENCE = rb"B[0-9A-Za-z]*_"
# How much one expansion of a parameter pack is taken to add.
_PACK_GROWTH = 16


def is_bomb(name: bytes, demangle: Callable[[bytes], bytes | None]) -> bool:
    if len(name) <= SURELY_SAFE:
        return False
    if len(name) > _LONGEST:
        return True
    growth: int = _PACK_GROWTH ** name.count(b"Dp")
    # Every reference ends with an underscore, and at most doubles the size.
    if growth << name.count(b"_") <= _MOST_GROWTH:
        return False
    references = re.findall(_RUST_REFERENCE if name.startswith(b"_R") else _CPP_REFERENCE, name)
    # Each use of a part can at most add all that came before that part's first use.
    for uses in Counter(references).values():
        growth *= uses + 1
    return growth > _MOST_GROWTH and not _finishes(name, demangle)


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
        has_finished = bool(answer.read(1))
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return has_finished
