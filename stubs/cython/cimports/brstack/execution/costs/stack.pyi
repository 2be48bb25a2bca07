from cython import pointer

CALL: int
RETURN: int
JUMP: int
UNWIND: int
FORWARD: int
INTERRUPT: int
STOP: int
CHARGE: int
MIDDLE: int
ENTRY: int

class Meaning:
    edge: int
    function: int
    back: int
    move: int
    landing: int
    size: int
    def __init__(
        self, edge: int, function: int, back: int, move: int, landing: int, size: int
    ) -> None: ...

class Step:
    clock: int
    source: int
    target: int
    flags: int
    meaning: Meaning
    def __init__(
        self, clock: int, source: int, target: int, flags: int, meaning: Meaning
    ) -> None: ...

class OpenCall:
    step: Step
    caller: int
    calls: int

class Sums:
    count: int
    calls: int
    returns: int
    cost: int
    pending: int
    forward: int
    joined: int

class Stack:
    frames: pointer[OpenCall]
    top: int
    sums: pointer[Sums]
    active: pointer[int]
    charges: pointer[Step]
    charge_count: int

class Known:
    source: int
    target: int
    flags: int
    owner: int
    meaning: Meaning
    skipped: int
    added: int
    times: int

class Tally:
    advance: int
    count: int
    is_plain: int

def open_call(stack: pointer[Stack], step: pointer[Step], caller: int) -> None: ...
def close_calls(stack: pointer[Stack], depth: int, clock: int) -> None: ...
def depth_of(stack: pointer[Stack], function: int, lowest: int) -> int: ...
def jump(stack: pointer[Stack], step: pointer[Step]) -> bool: ...
def forward(stack: pointer[Stack], step: pointer[Step]) -> bool: ...
def follow_usual(stack: pointer[Stack], step: pointer[Step]) -> bool: ...
