import cython
from cython.cimports.brstack.model.layout import Entry, Header

class LogCursor:
    site: cython.pointer[int]
    target: cython.pointer[int]

def cursor_at(address: int, run: cython.pointer[Header]) -> LogCursor: ...
def take_site(cursor: cython.pointer[LogCursor], target: cython.pointer[int]) -> int: ...
def entry_of(site: int, target: int, sites: bytearray) -> Entry: ...
