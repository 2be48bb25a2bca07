import pytest
from support.synthetic import addresses, compile_program

SOURCE = """
    .text
    .macro function name
    .globl \\name
    .type \\name, @function
\\name:
    .skip 0x100
    .size \\name, 0x100
    .endm
    function main
    function work
    function leaf
    .section .note.GNU-stack, "", @progbits
"""


class Program:
    """A binary whose three functions have no real code, and their ELF addresses."""

    def __init__(self, path):
        self.path = path
        self.main, self.work, self.leaf = map(addresses(path).get, ("main", "work", "leaf"))


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    # lld gives code an address that differs from its file offset.
    flags = "-fuse-ld=lld", "-Wl,--build-id"
    folder = tmp_path_factory.mktemp("program")
    return Program(compile_program(folder, SOURCE, *flags, compiler="clang-19", suffix=".s"))
