"""Indirect functions, whose symbols mark a resolver and not the code that runs."""

import re

import pytest
from support.synthetic import BASE, addresses, compile_program, mapping, space_with
from support.tools import brstack, needs_x86_64, run, tool

from brstack.symbols.spellings import spellings

LIBRARY = """
extern int fast;
static int wide(int n) { return n * 3; }
static int plain(int n) { return n * 5; }
static int other(int n) { return n * 7; }
static void *choose(void) { return fast ? wide : plain; }
int scale(int) __attribute__((ifunc("choose")));
void *unrelated(void) { return other; }
"""
PROGRAM = """
#include <string.h>
char from[500], to[500];
int main(int n, char **words) { for (int i = 0; i < 7; i++) memcpy(to, from, n * 300); }
"""


@pytest.mark.parametrize("target", ["x86_64", "aarch64"])
def test_implementations_go_by_the_functions_name(tmp_path, target):
    flags = "-O1", "-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld", "-Wl,--build-id"
    flags += f"--target={target}-linux-gnu", "-fasynchronous-unwind-tables"
    library = compile_program(tmp_path, LIBRARY, *flags, compiler="clang-19")
    places = [BASE + addresses(library)[name] for name in ("wide", "plain", "other")]
    region = space_with(mapping(library)).find(places[0])
    table = region.image.symbols
    known = [spellings(table, table.find(region.file_offset(place))) for place in places]
    assert known == [{b"wide", b"scale"}, {b"plain", b"scale"}, {b"other"}]
    run(tool("llvm-strip-19"), library)
    space = space_with(mapping(library))
    assert [space.symoff(place + 1) for place in places] == [*[b"scale+0x1"] * 2, b"[unknown]"]


@needs_x86_64
@pytest.mark.parametrize("linking", ["-pie", "-static"])
def test_tracing_memcpy_keeps_the_code_that_copies(tmp_path, linking):
    program = compile_program(tmp_path, PROGRAM, "-O1", "-fno-builtin", linking)
    for name in "memcpy", "main":
        brstack("trace", "--engine=software", "--function", name, "-o", name, program, cwd=tmp_path)
    whole = brstack("script", "-i", tmp_path / "main", "-F", "brstacksym").stdout
    (copier,) = set(re.findall(r"memcpy@plt\+0x0/(\w*mem\w+)\+0x0/", whole))
    assert brstack("calls", "-i", tmp_path / "memcpy").stdout.count(copier) >= 7
