import cython

from brstack.engines.software.x86_64.blocks import BlockTable as BlockTable

class Block:
    address: int
    next_in_bucket: cython.pointer[Block]
    entry: int
    checks_early: bool
    checking_entry: int
    pad: int
    stub: int
    waiting: int
    forwarder: int
