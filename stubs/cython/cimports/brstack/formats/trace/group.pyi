import cython

class Group:
    size: int
    history: int
    misses: int
    stored: cython.pointer[int]
    mend: cython.pointer[int]
    guesses: cython.pointer[int]
    tags: cython.pointer[int]
    words: cython.pointer[int]

def next_word(group: cython.pointer[Group]) -> int: ...
