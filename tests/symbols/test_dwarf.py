"""Every way of storing DWARF, against llvm-symbolizer."""

import json
import os
import random
import shlex
import sys
import warnings
from pathlib import Path

import pytest
from support.synthetic import compile_program, mapping, space_with
from support.tools import brstack, from_environment, needs_x86_64, record, run, tool

from brstack.model.errors import BrstackWarning
from brstack.symbols import libdw
from brstack.symbols.elf import Elf

SOURCE = """
struct big { long a, b, c, d, some_long_member_name, another_long_member_name; } big;
volatile long sink;
static inline __attribute__((always_inline)) void inner(long n) {
    for (long i = 0; i < n; i++) sink = i & 1 ? sink + big.a : sink ^ n;
}
static inline __attribute__((always_inline)) void middle(long n) {
    if (n) { long twice = 2 * n; inner(twice); }
    inner(n + 1);
}
__attribute__((noinline)) void plain(long n) { sink = n; }
__attribute__((noinline)) void outer(long n) { middle(n); plain(n); }
int main(int argc, char **argv) { outer(argc * 30000); }
"""


def build(folder, flags="-g", compiler="gcc", name="program"):
    (folder / f"{name}.c").write_text(SOURCE)
    run(tool(compiler), "-O2", *flags.split(), "-c", f"{name}.c", cwd=folder)
    run(tool(compiler), "-no-pie", *flags.split(), f"{name}.o", "-o", name, cwd=folder)
    return folder / name


def code(binary):
    with Elf.open(binary) as elf:
        text = elf.section(".text")
    return range(text.address, text.address + text.size)


def found(binary, **options):
    """Each address's frames. The outermost's name is the symbol table's business."""
    space = space_with(mapping(binary, 0), **options)
    stacks = {at: space.frames(at) for at in code(binary)}
    for at, frames in stacks.items():
        assert (space.line(at) or ())[1:4] == (frames[0][1:4] if frames else ())
    return {at: [*map(list, s[:-1]), ["", *s[-1][1:]]] for at, s in stacks.items() if s}


def expected(binary):
    command = tool("llvm-symbolizer-19"), "--output-style=JSON", "--no-demangle", "--obj", binary
    answers = run(*command, input="\n".join(map(hex, code(binary)))).stdout.splitlines()
    keys, stacks = ("FunctionName", "FileName", "Line", "Discriminator", "StartLine"), {}
    for at, answer in zip(code(binary), answers, strict=True):
        frames = [[frame[key] for key in keys] for frame in json.loads(answer)["Symbol"]]
        if frames[0][1].startswith("/"):
            stacks[at] = [*frames[:-1], ["", *frames[-1][1:]]]
    return stacks


def functions(stacks):
    return {frame[0] for frames in stacks.values() for frame in frames[:-1]}


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", "-gdwarf-4"),
        ("gcc", "-gdwarf-5 -gz"),
        ("gcc", "-g -gz=zlib-gnu"),
        ("gcc", "-gdwarf-4 -gsplit-dwarf"),
        ("clang-19", "-g -fdebug-info-for-profiling"),
        ("clang-19", "-gline-tables-only"),
        ("clang-19", "-g -gsplit-dwarf -ffunction-sections"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_frames_are_those_of_llvm_symbolizer(compiler, flags, tmp_path):
    binary = build(tmp_path, flags, compiler)
    ours = found(binary)
    run(tool("objcopy"), "--decompress-debug-sections", binary)
    assert ours == expected(binary)
    assert functions(ours) == {"inner", "middle"}
    assert 11 in {frames[0][2] for frames in ours.values()}
    assert "profiling" not in flags or any(s[0][3] for s in ours.values())


@pytest.mark.parametrize("flag", ["-fuse-ld=bfd", "-fuse-ld=gold", "-fuse-ld=mold", "-gz"])
def test_discarded_code_lends_no_lines_to_a_pie(flag, tmp_path):
    dead, live = ("".join(f"s += {n};\n" for n in range(1, count)) for count in (900, 100))
    source = f"volatile int s; void dead(void) {{\n{dead}}}\nint main() {{\n{live}}}"
    flags = "-g", "-O1", "-pie", "-ffunction-sections", "-Wl,--gc-sections", flag
    binary = compile_program(tmp_path, source, *flags)
    assert {frames[0][2] for frames in found(binary).values()} - {902} == set(range(903, 1003))


@needs_x86_64
def test_assembly_has_lines(tmp_path):
    source = ".globl main\nmain:\nnop\nret\n"
    binary = compile_program(tmp_path, source, "-g", "-no-pie", suffix=".s")
    assert [frames[0][2] for frames in found(binary).values()] == [3, 4]


@pytest.mark.parametrize("link", ["shared.debug", "{folder}/shared.debug"])
def test_dwz_shared_files(link, tmp_path):
    binary = build(tmp_path)
    wanted = expected(binary)
    (tmp_path / "other").write_bytes(binary.read_bytes())
    link = link.format(folder=tmp_path)
    run(tool("dwz"), "-m", "shared.debug", "-M", link, "program", "other", cwd=tmp_path)
    assert found(binary) == wanted
    (tmp_path / "shared.debug").rename(tmp_path / "moved")
    os.mkfifo(tmp_path / "shared.debug")
    assert found(binary, binaries=(str(tmp_path / "moved"),)) == wanted
    with pytest.warns(BrstackWarning, match="shared.debug', with --binary"):
        assert found(binary).keys() == wanted.keys()


def test_a_missing_split_file_costs_only_the_inlined_functions(tmp_path):
    binary = build(tmp_path, "-g -gsplit-dwarf")
    lines = {at: frames[0][1:3] for at, frames in expected(binary).items()}
    (tmp_path / "program.dwo").unlink()
    os.mkfifo(tmp_path / "program.dwo")
    with pytest.warns(BrstackWarning, match="split DWARF is in neither .*program.dwo"):
        assert {at: frames[0][1:3] for at, frames in found(binary).items()} == lines


@pytest.mark.parametrize("flags", ["-gdwarf-4 -gsplit-dwarf", "-g -gsplit-dwarf", "-g"])
def test_packages_and_zstd_need_a_later_libdw(flags, tmp_path):
    binary = build(tmp_path, flags, "clang-19")
    wanted = expected(binary)
    if "split" in flags:
        run(tool("llvm-dwp-19"), "-e", binary, "-o", f"{binary}.dwp")
        (tmp_path / "program.dwo").unlink()
    else:
        run(tool("objcopy"), "--compress-debug-sections=zstd", binary)
    if libdw.version() < (0, 189):
        with pytest.warns(BrstackWarning, match="needs elfutils 0.1"):
            found(binary)
    folder = from_environment("BRSTACK_NEW_LIBDW", "a folder with libdw 0.191 or later")
    here = Path(__file__).parent
    script = f"import test_dwarf; print(test_dwarf.found({str(binary)!r}))"
    paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": f"{here}:{here.parent}"}
    assert run(sys.executable, "-c", script, env=os.environ | paths).stdout == f"{wanted}\n"


@pytest.mark.parametrize("compiler", ["gcc", "clang-19"])
def test_damaged_dwarf_costs_lines_with_a_warning(compiler, tmp_path):
    binary = build(tmp_path, "-g", compiler)
    whole, event, addresses = binary.read_bytes(), mapping(binary, 0), code(binary)[::4]
    sections = [section for section in Elf(whole).sections if "debug" in section.name]
    chance, warned = random.Random(1), 0
    for _ in range(200):
        data, section = bytearray(whole), chance.choice(sections)
        for _ in range(6):
            data[section.offset + chance.randrange(section.size)] = chance.choice([0, 1, 127, 255])
        binary.write_bytes(data)
        space = space_with(event)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for at in addresses:
                space.frames(at)
        assert [each.category for each in caught] in ([], [BrstackWarning])
        warned += len(caught)
    assert warned > 20


@needs_x86_64
@pytest.mark.parametrize("format", ["llvm", "autofdo"])
def test_exports_find_a_separate_debug_file(format, tmp_path):
    build(tmp_path, "-gdwarf-4", "gcc-11", name="whole")
    objcopy = tool("objcopy")
    run(objcopy, "--only-keep-debug", "whole", "linked.debug", cwd=tmp_path)
    run(objcopy, "-g", "--add-gnu-debuglink=linked.debug", "whole", "program", cwd=tmp_path)
    record("-c", "101", "--", "./program", cwd=tmp_path)

    def profile(*binaries):
        options = [f"--binary={binary}" for binary in binaries]
        done = brstack("export", format, "-o", "counts", *options, cwd=tmp_path)
        (line,) = [line for line in done.stderr.splitlines() if "profile=counts" in line]
        command = shlex.split(line.partition("next:")[2])
        run(tool(command[0]), *command[1:], cwd=tmp_path)
        return (tmp_path / f"{binaries[0]}.{'prof' if format == 'llvm' else 'afdo'}").read_bytes()

    wanted = profile("whole")
    assert b"middle" in wanted
    assert profile("program") == wanted
    (tmp_path / "linked.debug").rename(tmp_path / "moved")
    assert profile("program", "moved") == wanted
