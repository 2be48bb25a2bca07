"""Makes the sound inputs that the fuzzer starts from."""

import lzma
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from brstack.arch.processors import PROCESSORS
from brstack.formats.elf_writer import CODE_ADDRESS, elf_file

_TEXTS = (
    "-F brstack",
    "-F comm,tid,pid,time,period,event,ip,sym,symoff,dso,brstack --ns",
    "-F comm,tid,time,ip,sym,dso,brstacksym",
    "-F pid,brstacksym",
)


def _go_table() -> bytes:
    """Go 1.20's table of two functions: its header, its names, its index and its records."""
    header = struct.pack("<I2xBB8Q", 0xFFFFFFF1, 1, 8, 2, 0, 0x1000, 72, 0, 0, 0, 88)
    return header + b"main.f\0\0main.g\0\0" + struct.pack("<9I", 0, 20, 256, 28, 1024, 0, 0, 256, 8)


def make(folder: Path) -> None:
    """Keeps the seeds that are there, so that a case's number means the same from run to run."""
    if (folder / "done").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)

    def run(*words: str) -> bytes:
        return subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE).stdout

    def brstack(line: str) -> bytes:
        return run(sys.executable, "-m", "brstack", *line.split())

    source = str(Path(__file__).with_name("program.c"))
    run("gcc", "-O1", "-g", "-Wl,--emit-relocs,-z,now,-E", source, "-o", "program.elf")
    (folder / "small.c").write_text("int g(void); int f(int n) { return n ? g() + 1 : 0; }")
    run("objcopy", "-S", "--add-gnu-debuglink=small.c", "program.elf", "stripped.elf")
    run("objcopy", "--compress-debug-sections=zlib", "program.elf", "packed.elf")
    run("objcopy", "--only-keep-debug", "-g", "program.elf", "symbols")
    (folder / "mini").write_bytes(lzma.compress((folder / "symbols").read_bytes()))
    (folder / "go").write_bytes(_go_table())
    tables = "--add-section=.gnu_debugdata=mini", "--add-section=.gopclntab=go"
    run("objcopy", "-S", *tables, "program.elf", "tables.elf")
    run("gcc", "-m32", "-shared", "-fPIC", "-nostdlib", "small.c", "-o", "narrow.elf")
    functions = {"f": range(CODE_ADDRESS, CODE_ADDRESS + 64)}
    (folder / "big.elf").write_bytes(elf_file(PROCESSORS["ppc64"], bytes(64), functions, bytes(8)))
    brstack("trace -q --engine software --function work -o program.trace -- ./program.elf")
    brstack("export perf -i program.trace -o program.data -c 19 --depth 12")
    brstack("export intel-pt -i program.trace -o bundle")
    brstack("merge program.data -o program.brprof")
    brstack("count --engine software -o program.counts -- ./program.elf")
    for number, options in enumerate(_TEXTS):
        text = brstack(f"script -i program.data --show-mmap-events --show-task-events {options}")
        (folder / f"{number}.txt").write_bytes(text)
    (folder / "done").touch()
