"""What the emulator engine costs beside plain QEMU, and how long a guest takes.

    python benchmarks/emulator.py gzip lua
    python benchmarks/emulator.py --sysroot ROOT --trace gzip lua
    python benchmarks/emulator.py --kernel IMAGE [--sysroot ROOT]

ROOT holds the programs for another processor, as from `dpkg-deb -x` of Debian's packages.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import workloads
from pairs import BRSTACK, compare

from brstack.engines.emulator.program import find_program


def real_programs(arguments, root, folder):
    ratios = []
    for name in arguments.names:
        path, *words = workloads.command(name, folder, arguments.scale)
        program = find_program((Path(path).name if root else path,), arguments.sysroot)
        line = [program.files[-1], *words]
        ours = ["-q", "--engine", "emulator", *root, "-o", folder / "data", "--", *line]
        commands = {
            "qemu": [f"qemu-{program.target.machine}", "-L", program.sysroot or "/", *line],
            "record": [BRSTACK, "record", *ours],
        }
        if arguments.trace:
            commands["trace"] = [BRSTACK, "trace", *ours]
        result = compare(commands, arguments.rounds)
        ratios.append(result.ratio("record", "qemu").median)
        costs = (f"{other} {result.ratio(other, 'qemu')}" for other in list(commands)[1:])
        print(f"{name}: QEMU {result.seconds('qemu')} s;", *costs, flush=True)
    print(f"record, geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def short_command(arguments, root, folder):
    """The first boot of a kernel also reads its symbols, which later ones find in the cache."""
    record = f"{BRSTACK} record -q --kernel {arguments.kernel} {' '.join(root)} -o data -- true"
    commands = {
        "first": f"PERF_BUILDID_DIR=$(mktemp -dp .) {record}",
        "later": f"PERF_BUILDID_DIR=kept {record}",
    }
    compare({"filling the cache": commands["later"]}, 1, folder)
    print(compare(commands, arguments.rounds, folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=workloads.NAMES)
    parser.add_argument("--sysroot", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("--kernel", type=lambda path: Path(path).resolve())
    parser.add_argument("--trace", action="store_true")
    parser.add_argument("--scale", type=float, default=0.2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    root = ["--sysroot", arguments.sysroot] if arguments.sysroot else []
    with tempfile.TemporaryDirectory() as folder:
        (short_command if arguments.kernel else real_programs)(arguments, root, Path(folder))


if __name__ == "__main__":
    main()
