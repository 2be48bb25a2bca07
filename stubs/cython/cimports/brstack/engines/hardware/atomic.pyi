import cython

ACQUIRE: int
RELEASE: int

def load(word: cython.pointer[int], order: int) -> int: ...
def store(word: cython.pointer[int], value: int, order: int) -> None: ...
