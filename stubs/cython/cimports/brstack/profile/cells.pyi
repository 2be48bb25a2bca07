from dataclasses import dataclass

LENGTH_SHIFT: int
COUNT_SHIFT: int
REGION_PAIRS: int

@dataclass
class EdgeSlot:
    source: int
    target: int
    tag: int
    tally: int

class EdgeRow:
    source_binary: int
    source: int
    target_binary: int
    target: int
    end: int
    detail: int
    count: int
    mispredicts: int
    cycles: int

@dataclass
class KnownRegion:
    space_key: int
    first: int
    extent: int
    base: int
    binary: int
