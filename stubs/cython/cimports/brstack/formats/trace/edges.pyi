import cython

SLOT_BITS: int
SLOTS: int
NUMBERS: int
CONTEXTS: int
LONGEST_RUN: int
RUN_STARTS: int
RUN_STOPS: int
RUN_HAS_THREAD: int
RUN_IS_32_BIT: int

def scrambled(word: int) -> int: ...
def odd_sites(site: cython.pointer[int], count: int) -> int: ...
def context_of(history: int) -> int: ...
def history_after(history: int, tag: int) -> int: ...
