class Slot:
    source: int
    target: int
    flags: int
    number: int

class Recent:
    target: int
    site: int
    table: int
    number: int

EDGE_NUMBERS: int
CONTEXTS: int
LONGEST_RUN: int
RECENTS: int
RUN_STARTS: int
RUN_STOPS: int
RUN_HAS_THREAD: int
RUN_IS_32_BIT: int

def context_of(history: int) -> int: ...
def history_after(history: int, number: int) -> int: ...
