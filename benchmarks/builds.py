"""Times exact mode on builds, scripts, compilers and short programs, beside `trace` and QEMU.

    python benchmarks/builds.py FOLDER [--source gzip-1.12.tar.xz] [--busy] [--with LIST] [NAME...]

`--source` is any GNU package, for the `configure` and `make` cases.
"""

import argparse
import shutil
import statistics
import subprocess
from pathlib import Path

import workloads
from pairs import BRSTACK, RECORD, busy_cores, compare

HERE = Path(__file__).parent.absolute()
SMALL_FILES = sorted(workloads.SMALL_FILES.glob("*.c"))
PREFIXES = {
    "exact": [*RECORD, "-c", "10007", "-o", "out.data", "--"],
    "trace": [BRSTACK, "trace", "--engine=software", "-o", "out.trace", "--"],
    "count": [BRSTACK, "count", "--engine=software", "-o", "out.count", "--"],
    "bursts": [*RECORD, "-o", "out.data", "--"],
}
PERL = "my %n; $n{$_ * 7919 % 97}++ for 1..45000; print qq($_ $n{$_}\\n) for keys %n"
AWK = "{ for (i = 1; i <= NF; i++) n[$i]++ } END { for (w in n) print n[w], w }"
BASH = 'for ((i = 0; i < 250000; i++)); do s="${i//1/x}"; n=$((n + ${#s})); done; echo $n'
TCL = "proc f n { expr {$n < 2 ? $n : [f [expr {$n - 1}]] + [f [expr {$n - 2}]]} }; puts [f 32]"
JQ = "[range(600000) | {a: ., b: tostring}] | map(.b | length) | add"
M4 = "define(f,`ifelse($1,0,,`f(decr($1))')')f(1500000)"
SHORT_PROGRAMS = "gawk", "bash", "tclsh", "sort", "sed", "objdump", "zstd", "jq", "bc", "grep", "m4"


def unpacked(folder, source):
    if source is None:
        raise SystemExit("give --source for `configure` and `make`")
    tree = folder / "source"
    if not tree.exists():
        tree.mkdir()
        subprocess.run(["tar", "-xf", source, "-C", tree, "--strip-components=1"], check=True)
        subprocess.run(["./configure", "-q"], cwd=tree, check=True)
    return tree


def script(name, folder, source, scale, emulated):
    """QEMU does not follow an exec, so it runs just the programs that do the work."""
    run = f"{HERE / 'programs/emulate'} " * emulated
    cc = f"gcc -wrapper {run}" if emulated else "gcc "
    files = [str(SMALL_FILES[n % len(SMALL_FILES)]) for n in range(int(72 * scale))]
    (folder / "fib.tcl").write_text(TCL)
    (folder / "count.m4").write_text(M4)
    (folder / "pi.bc").write_text("scale = 1700; 4 * a(1); halt\n")
    make = {
        "gcc": lambda: f"for f in {' '.join(files)}; do {cc} -w -O2 -c $f -o out.o; done",
        "scripts": lambda: (
            f"for i in $(seq {int(200 * scale)}); do {run}perl -e '{PERL}' | {run}sort; done"
        ),
        "configure": lambda: f"cd {unpacked(folder, source)} && ./configure -q CC='{cc}'",
        "make": lambda: f"cd {unpacked(folder, source)} && make -s clean && make -sj2 CC='{cc}'",
        "clang": lambda: (
            f"exec {run}clang++-19 -O2 -DLEVEL=2 -c {HERE / 'programs/mix.cpp'} -o out.o"
        ),
        "g++": lambda: f"exec {cc} -O2 -DLEVEL=2 -c {HERE / 'programs/mix.cpp'} -o out.o",
        "gawk": lambda: f"exec {run}gawk '{AWK}' {workloads.text(folder, 45)}",
        "bash": lambda: f"exec {run}bash -c '{BASH}'",
        "tclsh": lambda: f"exec {run}tclsh fib.tcl",
        "sort": lambda: f"exec {run}sort --parallel=1 -k2 {workloads.text(folder, 45)}",
        "sed": lambda: (
            rf"exec {run}sed -E 's/([a-z]+)_([a-z]+)/\2_\1/g' {workloads.text(folder, 45)}"
        ),
        "objdump": lambda: f"exec {run}objdump -d {shutil.which('gdb')}",
        "zstd": lambda: f"exec {run}zstd -9 --single-thread -c {workloads.text(folder, 45)}",
        "jq": lambda: f"exec {run}jq -n '{JQ}'",
        "bc": lambda: f"exec {run}bc -l pi.bc",
        "grep": lambda: (  # grep stops at the first match if its output is /dev/null
            rf"{run}grep -cE '(\w+) .*[0-9]{{2}}\b' {workloads.text(folder, 45)} > count"
        ),
        "m4": lambda: f"exec {run}m4 count.m4",
    }
    return ["sh", "-c", make[name]()]


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
names = "gcc", "scripts", "configure", "make", "clang", "g++", *SHORT_PROGRAMS
parser.add_argument("names", nargs="*", default=names)
parser.add_argument("--source", type=lambda path: Path(path).absolute())
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--scale", type=float, default=1, help="for the number of processes")
parser.add_argument("--busy", action="store_true", help="keep every core busy with a loop")
parser.add_argument("--with", dest="tools", default="exact,trace,qemu")
arguments = parser.parse_intermixed_args()
folder, tools = arguments.folder.absolute(), arguments.tools.split(",")
folder.mkdir(exist_ok=True)


def tidy():
    for name in "out.data", "out.trace", "out.count":
        (folder / name).unlink(missing_ok=True)


print("| Case | Seconds alone |", " | ".join(tools), f"| Peak MB, {tools[0]} |")
print("|---" * (len(tools) + 3) + "|")
short = {tool: [] for tool in tools}
for name in arguments.names:
    commands = {
        tool: PREFIXES.get(tool, [])
        + script(name, folder, arguments.source, arguments.scale, tool == "qemu")
        for tool in ("alone", *tools)
    }
    with busy_cores(arguments.busy):
        result = compare(commands, arguments.rounds, folder, tidy)
    ratios = {tool: result.ratio(tool, "alone") for tool in tools}
    for tool, ratio in ratios.items():
        short[tool] += [ratio.median] * (name in SHORT_PROGRAMS)
    row = name, f"{result.seconds('alone').median:.2g}", *map(str, ratios.values())
    print("|", " | ".join(row), f"| {result.peak_mb(tools[0]):.0f} |", flush=True)
if short[tools[0]]:
    means = (f"{statistics.geometric_mean(values):.3g}" for values in short.values())
    print("| Short programs' geometric mean | |", " | ".join(means), "| |")
