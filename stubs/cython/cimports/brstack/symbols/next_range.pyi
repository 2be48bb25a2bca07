from cython import pointer

class NextRange:
    def __call__(
        self, die: int, at: int, base: pointer[int], start: pointer[int], end: pointer[int]
    ) -> int: ...
