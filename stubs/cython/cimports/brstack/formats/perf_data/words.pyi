import cython

class Located:
    record: cython.p_const_uchar
    size: int
    mode: int
    event: int

def word_at(record: cython.p_const_uchar, index: int, big: bool) -> int: ...
