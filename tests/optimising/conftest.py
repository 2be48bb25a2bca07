from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from support.tools import brstack, run, tool

HERE = Path(__file__).parent

LINKS = {
    "pie": ("-fPIE", "-pie"),
    "fixed": ("-fno-pie", "-no-pie"),
    "lld": ("-fPIE", "-pie", "-fuse-ld=lld"),
    "lld-padded": ("-fPIE", "-pie", "-fuse-ld=lld", "-Wl,-z,separate-code"),
    "lld-fixed": ("-fno-pie", "-no-pie", "-fuse-ld=lld"),
    "library": ("-fPIC", "-shared"),
}


class Subject(NamedTuple):
    binary: Path
    program: Path
    recording: Path


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Builds workload.c, linked in one of the ways above, and records it."""

    @cache
    def build(link, *flags, relocations=True, compiler="clang-19"):
        folder = tmp_path_factory.mktemp(link)
        binary = program = folder / ("libwork.so" if link == "library" else "work")
        options = "-O2", "-gdwarf-4", "-Wl,--build-id", *["-Wl,--emit-relocs"] * relocations
        run(tool(compiler), *options, *LINKS[link], *flags, HERE / "workload.c", "-o", binary)
        if link == "library":
            program = folder / "launcher"
            run(tool("clang-19"), binary, "-o", program)
        brstack("record", "-c", "101", "-o", folder / "perf.data", "--", program, "6000")
        return Subject(binary, program, folder / "perf.data")

    return build
