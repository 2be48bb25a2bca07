class Transition:
    state: int
    following: int
    start: int
    size: int
    symbol: int
