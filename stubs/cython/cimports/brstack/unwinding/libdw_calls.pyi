from cython import p_uchar, p_ulong, p_void, pointer

class Operation:
    code: int
    first: int
    second: int

class FindFrame:
    def __call__(self, table: int, address: int, frame: pointer[p_void]) -> int: ...

class DescribeFrame:
    def __call__(self, frame: p_void, start: p_ulong, end: p_ulong, is_signal: p_uchar) -> int: ...

class FindCfa:
    def __call__(
        self, frame: p_void, operations: pointer[pointer[Operation]], count: pointer[int]
    ) -> int: ...

class FindRegister:
    def __call__(
        self,
        frame: p_void,
        number: int,
        room: pointer[Operation],
        operations: pointer[pointer[Operation]],
        count: pointer[int],
    ) -> int: ...

def free(memory: p_void) -> None: ...
