from brstack.engines.software.x86_64.linker import Linker as Linker

INDIRECT_CALL: int
PAD: int
DEFERRED: int

class Link:
    address: int
    end: int
    way: int
