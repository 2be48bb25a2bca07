PAUSED: int
COMPRESSED_RETURN: int
INDIRECT: int
INDIRECT_RETURN: int
NO_CODE: int
NEEDS_BIT: int
BAD_RETURN: int

class Step:
    following: int
    source: int
    instructions: int
    bits: int
    ending: int
    entries: int
    calls: int
    pooled: int
    flags: int
