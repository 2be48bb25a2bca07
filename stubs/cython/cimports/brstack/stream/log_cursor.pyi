import cython
from cython.cimports.brstack.model.layout import Entry, Header

class LogCursor:
    site: cython.pointer[int]
    target: cython.pointer[int]
    def __init__(self, site: cython.pointer[int], target: cython.pointer[int]) -> None: ...

class Site:
    place: int
    distance: int
    flags: int

MODULE_SHIFT: int

def cursor_at(address: int, run: cython.pointer[Header]) -> LogCursor: ...
def expand(entry: cython.pointer[Entry], log: LogCursor, count: int, sites: bytearray) -> None: ...
def entry_of(site: int, target: int, sites: bytearray, origins: bytes) -> Entry: ...
