"""Symbols, stubs, demangling and source lines, against perf and binutils."""

import random
import re

import pytest
from support.synthetic import (
    BASE,
    addresses,
    code_segment,
    compile_program,
    mapping,
    space_with,
    stack,
    write_recording,
)
from support.tools import needs_x86_64, reference_perf, run, tool

from brstack.model.errors import FormatError
from brstack.symbols.demangle import demangle
from brstack.symbols.elf import Elf

CALLER = """
#include <math.h>
#include <stdio.h>
#include <string.h>
int (*volatile pointer)(const char *);
int main(int argc, char **argv) {
    pointer = puts;
    puts(argv[0]);
    return tan(argc) + strlen(argv[0]);
}
"""

ALIASES = """
    .text
    .macro function name, binding, size
    \\binding \\name
    .type \\name, @function
    .size \\name, \\size
\\name:
    .endm
    function a_long_weak_name, .weak, 8
    function strong, .local, 8
    .skip 8
    function a_long_local_name, .local, 8
    function __global, .globl, 8
    .skip 8
    function __long_with_underscores, .globl, 8
    function plain, .globl, 8
    function plain_and_long, .globl, 8
    .skip 16
    function sized, .local, 8
    function unsized_local, .local, 0
    .skip 16
first_label:
second_label:
    .skip 8
    function SyS_call, .local, 8
    function sys_call, .local, 8
    .skip 8
    .section .note.GNU-stack, "", @progbits
"""


def library(name):
    return run(tool("g++"), f"-print-file-name={name}").stdout.strip()


def called_by_main(binary):
    listing = run(tool("objdump"), "--disassemble=main", binary).stdout
    return [int(target, 16) for target in re.findall(r"call +([0-9a-f]+) <", listing)]


def assert_same_as_perf(binary, folder, count=20_000):
    _, address, size = code_segment(binary)
    points = range(BASE + address, BASE + address + size, size // count | 1)
    stacks = [stack(*((at, at) for at in points[n : n + 64])) for n in range(0, len(points), 64)]
    path = write_recording(folder / "perf.data", mapping(binary), *stacks)
    lines = run(reference_perf(), "script", "-F", "brstacksym", "-i", path).stdout.splitlines()
    pairs = [pair for line in lines for pair in reversed(line.split("/-/-/-/0//- ")[:-1])]
    space = space_with(mapping(binary))
    ours = [space.symoff(at).decode() for at in points]
    assert ours == [pair[: len(pair) // 2] for pair in pairs]
    return {name.rpartition("+")[0] for name in ours}


@needs_x86_64
@pytest.mark.parametrize("name", ["libc.so.6", "libm.so.6", "libstdc++.so.6"])
def test_system_libraries_are_named_as_by_perf(name, tmp_path):
    assert len(assert_same_as_perf(library(name), tmp_path)) > 200


@needs_x86_64
def test_aliases_are_chosen_as_by_perf(tmp_path):
    binary = compile_program(tmp_path, ALIASES, "-shared", suffix=".s")
    names = assert_same_as_perf(binary, tmp_path)
    assert {"strong", "__global", "plain_and_long", "second_label", "sys_call"} <= names


@needs_x86_64
@pytest.mark.parametrize(
    "flags",
    [
        "-pie",
        "-no-pie",
        "-Wl,-z,now",
        "-fcf-protection -Wl,-z,ibtplt",
        "-fuse-ld=lld",
        "-fuse-ld=mold",
    ],
)
def test_every_linkers_stubs_and_functions(flags, tmp_path):
    if "mold" in flags:
        tool("mold")
    binary = compile_program(tmp_path, CALLER, "-lm", *flags.split(), compiler="clang-19")
    base = 0 if flags == "-no-pie" else BASE
    space = space_with(mapping(binary, base))
    assert space.symoff(base + addresses(binary)["main"] + 3) == b"main+0x3"
    names = [space.symoff(base + target) for target in called_by_main(binary)]
    assert names == [b"puts@plt+0x0", b"tan@plt+0x0", b"strlen@plt+0x0"]


@needs_x86_64
def test_static_program_names_stubs_after_their_indirect_functions(tmp_path):
    binary = compile_program(tmp_path, CALLER, "-static", "-fno-builtin", "-lm")
    assert space_with(mapping(binary, 0)).symbol(called_by_main(binary)[-1]) == b"strlen@plt"


@pytest.mark.parametrize("target", ["i386", "aarch64", "aarch64_be", "armv7", "powerpc64le"])
def test_other_processors_binaries(target, tmp_path):
    source = "void out(void); void other(void); int first(int n) { out(); other(); return n; }"
    flags = f"--target={target}-linux-gnu", "-fuse-ld=lld", "-shared", "-fPIC", "-nostdlib"
    binary = compile_program(tmp_path, source, *flags, compiler="clang-19")
    base = 0x7000_0000
    space = space_with(mapping(binary, base))
    assert space.symoff(base + addresses(binary)["first"] + 4) == b"first+0x4"
    if target in ("i386", "aarch64"):
        listing = run(tool("llvm-objdump-19"), "-d", binary).stdout
        stubs = re.findall(r"(?m)^([0-9a-f]+) <(\w+@plt)>:", listing)
        assert len(stubs) == 2
        assert [(at, space.symbol(base + int(at, 16)).decode()) for at, _ in stubs] == stubs


def test_cpp_names_are_those_of_cxxfilt_without_parameters():
    listing = run(tool("nm"), "-D", "--without-symbol-versions", library("libstdc++.so.6")).stdout
    names = [name for name in listing.split() if name.startswith("_Z")]
    names += [
        "_ZN1n1fIiEEPKcT_.cold",
        "_ZZNK1A1fEiENKUlT_E_clIiEEDaS0_",
        "_ZlsI1AERSoS1_RKT_",
        "_ZN12_GLOBAL__N_11fIPFviEEEvT_",
        "_ZN1AcvT_IiEEv",
        "_ZNO1A1fEv",
        "_Znot_mangled",
    ]
    expected = run(tool("c++filt"), "-p", "-i", input="\n".join(names)).stdout.splitlines()
    assert len(names) > 3000
    assert [demangle(name.encode()).decode() for name in names] == expected


@pytest.mark.parametrize(
    ("mangled", "name"),
    [
        (b"_ZN3std2rt10lang_start17h0123456789abcdefE", b"std::rt::lang_start"),
        (
            b"_ZN38_$LT$a..B$u20$as$u20$core..fmt..Do$GT$3fmt17h0123456789abcdefE.llvm.12",
            b"<a::B as core::fmt::Do>::fmt",
        ),
        (b"_RNvNtCs1234_7mycrate3foo3bar", b"mycrate::foo::bar"),
        (b"_Rubbish", b"_Rubbish"),
    ],
)
def test_rust_names(mangled, name):
    assert demangle(mangled) == name


def test_demangling_can_be_turned_off(tmp_path):
    source = "namespace n { int f(int) { return 0; } } int main() {}"
    binary = compile_program(tmp_path, source, compiler="g++", suffix=".cpp")
    at = BASE + addresses(binary)["_ZN1n1fEi"]
    assert space_with(mapping(binary)).symbol(at) == b"n::f"
    assert space_with(mapping(binary), demangle=False).symbol(at) == b"_ZN1n1fEi"


@pytest.mark.parametrize("flags", ["-gdwarf-4 -no-pie", "-gdwarf-5", "-g -gz"])
def test_lines_and_inlined_frames_are_those_of_addr2line(flags, tmp_path):
    source = """volatile int sink;
        static inline __attribute__((always_inline)) void inner(int n) {
            sink = n;
        }
        int main(int argc, char **argv) {
            inner(argc);
            return sink;
        }"""
    binary = compile_program(tmp_path, source, "-O1", *flags.split())
    base = 0 if "-no-pie" in flags else BASE
    at = addresses(binary)["main"]
    lines = run(tool("addr2line"), "-fie", binary, hex(at)).stdout.split()
    frames = space_with(mapping(binary, base)).frames(base + at)
    assert [part for f in frames for part in (f.function, f"{f.file}:{f.line}")] == lines
    assert [(frame.function, frame.line) for frame in frames] == [("inner", 3), ("main", 6)]


def test_code_bytes_are_the_files(tmp_path):
    binary = compile_program(tmp_path, CALLER, "-lm")
    offset, address, size = code_segment(binary)
    code = space_with(mapping(binary)).code(BASE + address, size)
    assert code == binary.read_bytes()[offset : offset + size]


@pytest.mark.filterwarnings("ignore::brstack.model.errors.BrstackWarning")
def test_damaged_binaries_do_no_harm(tmp_path):
    binary = compile_program(tmp_path, CALLER, "-lm")
    event, whole = mapping(binary, build_id=b""), binary.read_bytes()
    _, address, size = code_segment(binary)
    chance = random.Random(1)
    named = 0
    for _ in range(300):
        data = bytearray(whole[: chance.choice([len(whole)] * 5 + [chance.randrange(len(whole))])])
        for _ in range(40):
            # The headers and tables are at the two ends.
            data[chance.randrange(-3500, 1800) % len(data)] = chance.choice([0, 1, 0x7F, 0xFF])
        binary.write_bytes(data)
        space = space_with(event)
        for at in range(BASE + address, BASE + address + size, 8):
            named += space.symoff(at) != b"[unknown]"
            space.code(at, 15)
    assert named > 1000


def test_a_file_of_another_kind_is_refused():
    with pytest.raises(FormatError, match="not an ELF file"):
        Elf(b"#!/bin/sh\n" * 10)
