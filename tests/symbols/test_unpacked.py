"""Large compressed DWARF, which is read from a decompressed copy in the cache."""

import os
import sys
from pathlib import Path

import pytest
from support.synthetic import compile_program, mapping, space_with
from support.tools import from_environment, run, tool

from brstack.model.errors import BrstackWarning
from brstack.symbols.elf import Elf

SOURCE = """
volatile int sink, a_name_that_compresses_well_well_well_well_well_well_well_well_well_well_well;
static inline __attribute__((always_inline)) void inner(int n) { while (n--) sink = n; }
int main(int count, char **words) { inner(count); inner(2 * count); }
"""


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr("brstack.symbols.unpacked._LEAST_SIZE", 1)
    monkeypatch.setattr("brstack.symbols.unpacked._STEP", 64)


def frames(binary):
    with Elf.open(binary) as elf:
        text = elf.section(".text")
    space = space_with(mapping(binary, 0))
    return [space.frames(at) for at in range(text.address, text.address + text.size)]


def compressed(folder, method):
    binary = compile_program(folder, SOURCE, "-O1", "-g", "-no-pie")
    wanted = frames(binary)
    assert max(map(len, wanted)) == 2
    run(tool("objcopy"), f"--compress-debug-sections={method}", binary)
    return binary, wanted


def copies():
    return list(Path(os.environ["PERF_BUILDID_DIR"], "[dwarf]").rglob("elf"))


def test_the_copy_is_made_once_and_is_what_libdw_reads(tmp_path):
    binary, wanted = compressed(tmp_path, "zlib")
    assert frames(binary) == wanted
    (copy,) = copies()
    assert (frames(binary), copy.stat().st_mode & 0o77) == (wanted, 0)
    copy.write_bytes(copy.read_bytes().replace(b"inner", b"INNER"))
    assert "INNER" in {frame.function for each in frames(binary) for frame in each}
    os.utime(binary, (0, 0))
    assert frames(binary) == wanted


@pytest.mark.parametrize("method", ["zlib", "zstd"])
def test_a_later_libdw_reads_it_too(tmp_path, method):
    binary, wanted = compressed(tmp_path, method)
    folder = from_environment("BRSTACK_NEW_LIBDW", "a folder with libdw 0.191 or later")
    here = Path(__file__).parent
    script = "import test_unpacked, brstack.symbols.unpacked as module; module._LEAST_SIZE = 1\n"
    script += f"print(test_unpacked.frames({str(binary)!r}))"
    paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": f"{here}:{here.parent}"}
    assert run(sys.executable, "-c", script, env=os.environ | paths).stdout == f"{wanted}\n"
    (copy,) = copies()
    copy.write_bytes(copy.read_bytes().replace(b"inner", b"INNER"))
    assert "INNER" in run(sys.executable, "-c", script, env=os.environ | paths).stdout


def test_no_cache_costs_nothing_and_damage_only_lines(tmp_path):
    binary, wanted = compressed(tmp_path, "zlib")
    (cache := Path(os.environ["PERF_BUILDID_DIR"])).write_text("")
    assert frames(binary) == wanted
    cache.unlink()
    data = bytearray(binary.read_bytes())
    at = Elf(bytes(data)).section(".debug_info").offset + 24
    data[at + 4 : at + 36] = bytes(32)
    binary.write_bytes(data)
    with pytest.warns(BrstackWarning, match="source lines"):
        assert not any(frames(binary))
    assert not copies()
