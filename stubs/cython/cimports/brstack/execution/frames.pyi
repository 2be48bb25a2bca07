class Place:
    address: int
    function: int
    label: int
    is_entry: int
    is_named: int
    is_wanted: int
    serial: int
    depth: int

class StackFrame:
    site: int
    function: int
    label: int
    serial: int
    is_interruption: int
    is_wanted: int

class Effect:
    instructions: int
    action: int
    site: int
    place: int

class Change:
    kept: int
    opened: int
    label: int
    instruction: int
    time: int
    entries: int
    is_wanted: int
    began_earlier: int

class ClosedCall:
    label: int
    depth: int
    start_instruction: int
    end_instruction: int
    start_time: int
    end_time: int
    began_earlier: int

class Longest:
    calls: int
    length: int
    tid: int
    start: int
    end: int

class Frequency:
    series: int
    length: int
    calls: int

def shorten(data: bytes, size: int) -> None: ...
