"""Stores one file of each format, and what a release prints for it. Run once for each release:

    PYTHON_OF_THE_RELEASE tests/released/write.py tests/released/VERSION

It uses the release's inner modules, so a later release may need it amended.
"""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import brstack
from brstack.cli.main import main
from brstack.engines.software import task
from brstack.formats.perf_data.writer import Writer
from brstack.model.events import KERNEL_PID, Code, Mapping
from brstack.model.runs import CONTIGUOUS, MODE_KERNEL, RunBatch

HERE = Path(__file__).resolve().parent
PROGRAM = "/tmp/released/program"
KERNEL, VDSO = 0xFFFFFFFF81000000, 0x7FFFF7FC0000
COMMANDS = """\
script -i samples.data -F comm,pid,tid,time,period,event,ip,brstack --show-mmap-events
report -i samples.data --binary program
script -i program.trace -F tid,time,brstack --show-mmap-events --show-task-events
insns -i program.trace --all --binary program
calls -i program.trace --binary program
report -i program.trace --binary program --sort addr_from,addr_to,type
report -i merged.brprof --binary program --sort addr_from,addr_to,type
report -i merged.brprof --binary program --view blocks
annotate collatz -i merged.brprof --binary program --format json
export bolt -i merged.brprof --binary program -o -
script -i guest.data -F brstacksym,dso
annotate guest_collatz -i guest.data
annotate collatz -i guest.data --dso [vdso]
"""


def command(line):
    sys.argv[:] = "brstack", *line.split()
    assert main() == 0


def write_guest():
    """A real kernel is not ours to store, so the program stands in for it and for its vDSO."""
    image = Path("program").read_bytes()
    names = subprocess.check_output(["nm", "-n", "program"], text=True).splitlines()
    symbols = [f"{KERNEL:x} T _text"]
    for address, kind, name in map(str.split, names):
        if kind in "tT":
            symbols.append(f"{KERNEL + int(address, 16) % 4096:x} T guest_{name}")
    # With these, the compressed symbols take two records.
    noise = random.Random(1)
    symbols += (f"{KERNEL + 4096 + n:x} t f{noise.randbytes(200).hex()}" for n in range(300))
    kallsyms = "".join(f"{line}\n" for line in symbols).encode()

    recording = brstack.open("samples.data")
    runs = [run for run in recording if all(b.source >> 12 == b.target >> 12 for b in run.branches)]
    pid = runs[-1].pid

    def moved(run, base):
        branches = [
            branch._replace(source=base + branch.source % 4096, target=base + branch.target % 4096)
            for branch in run.branches
        ]
        return run._replace(pid=pid, tid=pid, ip=base + run.ip % 4096, branches=tuple(branches))

    writer = Writer("guest.data", recording.description._replace(engine="emulator", build_ids={}))
    where = 0, KERNEL_PID, 0, KERNEL, 8192, KERNEL, "[kernel.kallsyms]_text"
    writer.write(Mapping(*where, build_id=b"\1" * 20, contents=kallsyms))
    build_id = recording.description.build_ids[PROGRAM]
    writer.write(Mapping(0, pid, pid, VDSO, 4096, 0, "[vdso]", build_id=build_id, contents=image))
    writer.write(Code(0, KERNEL_PID, KERNEL, image[:4096]))
    in_kernel = [moved(run, KERNEL)._replace(flags=MODE_KERNEL | CONTIGUOUS) for run in runs]
    writer.write(RunBatch.from_runs([*in_kernel, moved(runs[-1], VDSO)]))
    writer.close()


os.chdir(sys.argv[1])
flags = "-O1 -static -nostdlib -Wl,--build-id,--emit-relocs,-z,noseparate-code -fno-ident"
subprocess.run(["cc", *flags.split(), HERE / "program.c", "-o", "program"], check=True)
os.makedirs(os.path.dirname(PROGRAM))
shutil.copy("program", PROGRAM)

# Nothing of this machine is stored: neither its names, nor its kernel's vDSO.
system = os.uname_result(("Linux", "example", "6.1.0", "", "x86_64"))
os.uname, task.VDSO = lambda: system, None
command(f"record --engine software -c 17 --depth 8 -o samples.data -- {PROGRAM}")
command(f"trace --engine software -o program.trace -- {PROGRAM}")
command("merge -o merged.brprof samples.data program.trace")
command("export parquet -i samples.data -o samples.parquet")
write_guest()
shutil.rmtree(os.path.dirname(PROGRAM))

with open("output.txt", "w") as output:
    for line in COMMANDS.splitlines():
        print("$ brstack", line, file=output, flush=True)
        program = Path(sys.executable).with_name("brstack")
        subprocess.run([program, *line.split()], stdout=output, check=True)
