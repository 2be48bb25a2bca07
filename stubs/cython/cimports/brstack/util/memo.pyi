from cython import pointer

class Cell:
    first: int
    second: int
    third: int
    owner: int
    values: pointer[int]

class Memo:
    cells: pointer[Cell]
    mask: int
    used: int

def release(memo: pointer[Memo]) -> None: ...
def clear(memo: pointer[Memo]) -> int: ...
def home(memo: pointer[Memo], first: int, second: int, third: int, owner: int) -> pointer[Cell]: ...
def find(memo: pointer[Memo], first: int, second: int, third: int, owner: int) -> pointer[Cell]: ...
def claim(
    memo: pointer[Memo], first: int, second: int, third: int, owner: int
) -> pointer[Cell]: ...
