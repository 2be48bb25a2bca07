class Symbol:
    start: int
    size: int
    name: int
    rank: int
