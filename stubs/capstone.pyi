# The part of capstone that brstack uses.
from collections.abc import Iterator

CS_ARCH_ARM64: int
CS_ARCH_PPC: int
CS_ARCH_RISCV: int
CS_MODE_64: int
CS_MODE_BIG_ENDIAN: int
CS_MODE_LITTLE_ENDIAN: int
CS_MODE_RISCV64: int
CS_MODE_RISCVC: int

class Cs:
    def __init__(self, arch: int, mode: int) -> None: ...
    def disasm_lite(
        self, code: bytes, offset: int, count: int = 0
    ) -> Iterator[tuple[int, int, str, str]]: ...
