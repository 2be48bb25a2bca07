"""Times the reading of complete traces: against libipt and lldb-22, and by itself.

    python benchmarks/traces.py FOLDER prepare [--program python3] [--scale 0.1]
    python benchmarks/traces.py FOLDER count|raw|layers|memory [--program python3]

`prepare` traces a real program and exports it as Intel PT, and a shorter run of it for LLDB.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import workloads
from pairs import BRSTACK, Spread, compare, time_command

import brstack
from brstack.formats.trace.layout import CHUNK_HEADER, FILE_HEADER

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import pt

# LLDB prints some hundred thousand instructions a second, so it gets only the start.
LLDB_BYTES = 600_000


def output_of(command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def prepare(stem, arguments):
    command = workloads.command(arguments.program, stem.parent, arguments.scale)
    options = {"engine": arguments.engine, "stdout": subprocess.DEVNULL}
    result = brstack.trace(command, f"{stem}.trace", **options)
    print(f"{result.branches:,} branches, {result.size / result.branches:.3f} bytes each")
    for suffix in "pt", "short":
        shutil.rmtree(f"{stem}.{suffix}", ignore_errors=True)
    print(brstack.export("intel-pt", result.path, f"{stem}.pt"))
    short = shutil.copytree(f"{stem}.pt", f"{stem}.short", ignore=lambda *_: [first_buffer(stem)])
    with open(f"{stem}.pt/{first_buffer(stem)}", "rb") as file:
        packets = file.read(LLDB_BYTES)
    Path(short, first_buffer(stem)).write_bytes(packets[: packets.rindex(pt.PSB)])


def first_buffer(stem):
    description = json.loads(Path(f"{stem}.pt/trace.json").read_text())
    return description["processes"][0]["threads"][0]["iptTrace"]


def count(stem, arguments):
    bundle, one_core = Path(f"{stem}.pt/trace.json"), ["taskset", "-c", "0"]
    ours = [BRSTACK, "insns", "--count", "-i", bundle]
    libipt = pt.libipt_command(pt.build_libipt(stem.parent), "count", bundle)
    total = output_of(ours)
    assert total == output_of(libipt)
    size = (bundle.parent / first_buffer(stem)).stat().st_size
    print(f"{size / 1e6:.0f} MB, {int(total):,} instructions")
    commands = {"one core": one_core + ours, "all cores": ours, "libipt": one_core + libipt}
    print(compare(commands, arguments.rounds))


def raw(stem, arguments):
    bundle = f"{stem}.short/trace.json"
    dump = "thread trace dump instructions --forwards --all --raw --file /dev/null"
    lldb = ["lldb-22", "-b", "-x", "-o", f"trace load {bundle}", "-o", dump]
    print(f"{int(output_of([BRSTACK, 'insns', '--count', '-i', bundle])):,} instructions")
    print(
        compare(
            {"brstack": [BRSTACK, "insns", "--raw", "-i", bundle], "lldb-22": lldb},
            arguments.rounds,
        )
    )


def layers(stem, arguments):
    rates = []
    for _ in range(arguments.rounds):
        start = time.perf_counter()
        with brstack.open_trace(f"{stem}.trace") as trace:
            units = [layer.units for layer in trace.layers()]
        rates.append(units[0] / (time.perf_counter() - start) / 1e6)
    print(f"units by layer: {units}; million instructions a second: {Spread.of(rates)}")


def memory(stem, arguments):
    """Reads the trace's chunks over and over, in one file of at least 2 billion branches."""
    data, branches = Path(f"{stem}.trace").read_bytes(), brstack.info(f"{stem}.trace").branches
    start, end = FILE_HEADER.size + FILE_HEADER.unpack_from(data)[2], -CHUNK_HEADER.size
    repeats, path = -(-2_000_000_000 // branches), Path(f"{stem}.long")
    with path.open("wb") as file:
        file.writelines([data[:start], *[data[start:end]] * repeats, data[end:]])
    del data
    print(f"{branches * repeats:,} branches")
    for words in ["insns", "--count"], ["report"]:
        print(*words, time_command([BRSTACK, *words, "-i", path]))
    path.unlink()


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (prepare, count, raw, layers, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--program", default="python3", choices=workloads.NAMES + workloads.OTHERS)
    parser.add_argument("--scale", type=float, default=0.1)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    jobs[arguments.job](arguments.folder.resolve() / arguments.program, arguments)
