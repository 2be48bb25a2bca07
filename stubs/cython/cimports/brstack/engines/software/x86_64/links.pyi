INDIRECT_CALL: int
PAD: int
DEFERRED: int

class Link:
    address: int
    end: int
    way: int
