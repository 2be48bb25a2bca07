from cython import p_char, pointer

HINTS: int

class AddressRange:
    first: int
    base: int
    key: int
    before: int
    after: int
    next: int
    extent: int
    shown: int

def covers(range_: pointer[AddressRange], key: int, address: int) -> bool: ...
def hint(hints: pointer[int], key: int, address: int) -> pointer[int]: ...
def hinted(store: p_char, hints: pointer[int], key: int, address: int) -> pointer[AddressRange]: ...
def texts(range_: pointer[AddressRange]) -> p_char: ...
