import cython

from brstack.engines.software.x86_64.blocks import BlockTable as BlockTable

CHECKED: int
UNCHECKED: int
CALLED: int

class TranslatedBlock:
    place: int
    next_in_bucket: cython.pointer[TranslatedBlock]
    ways_in: cython.pointer[int]
    stub: int
    call_stub: int
    waiting: int
    forwarder: int
    checks_early: bool
    has_pad: bool
    ignores_flags: bool

class Waiting:
    end: int
    way: int
    next: int
