from typing import TypeAlias

Bytes: TypeAlias = bytes | bytearray | memoryview
WritableBytes: TypeAlias = bytearray | memoryview

class Entry:
    source: int
    target: int
    flags: int

class Header:
    time: int
    pid: int
    tid: int
    cpu: int
    event: int
    ip: int
    period: int
    addr: int
    flags: int
    hw_index: int
    first: int
    count: int
    chain_first: int
    chain_count: int
