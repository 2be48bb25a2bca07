"""What each kind of profile gains on SQLite and Lua, trained and timed on different inputs.

    python benchmarks/optimising/gains.py WORK build --sqlite DIR --lua DIR
    python benchmarks/optimising/gains.py WORK time --rounds 100

The folders hold SQLite's amalgamation and Lua 5.4's sources. `build` keeps the binaries that WORK
already has, and `time` adds to the rounds already there, so both can be run in pieces.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import workloads

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
from pairs import BRSTACK, time_command  # noqa: E402

from brstack.outputs.optimisers.tools import BOLT_OPTIONS, RELOCATION_OPTIONS  # noqa: E402

# The generator of each program's input, and the sizes to train on and to time.
INPUTS = {"sqlite": (workloads.sql, 400_000, 35_000), "lua": (workloads.lua, 20_000, 1_500)}
COMPILE = ("clang-19", "-O2", "-g", "-fdebug-info-for-profiling", "-w", "-Wl,--emit-relocs")
GCC = ("gcc-11", "-O2", "-gdwarf-4", "-w")
VARIANTS = {
    "plain": "No profile",
    "instrumented": "BOLT, its own instrumentation",
    "brstack": "BOLT, `brstack record`",
    "timer": "BOLT, timer samples at 4 kHz",
    "fast_timer": "BOLT, timer samples at 25 kHz",
    "autofdo": "AutoFDO, `brstack record`",
    "gcc": "No profile, GCC",
    "gcc_autofdo": "GCC's AutoFDO, `brstack record`, against plain GCC",
}


class Builder:
    """Each public method builds the variant of its name."""

    def __init__(self, folder: Path, sources: list[str | Path]) -> None:
        self.folder = folder
        self.sources = sources

    def plain(self) -> None:
        self._run(*COMPILE, *self.sources, "-lm", "-o", "plain")

    def instrumented(self) -> None:
        counts = f"-instrumentation-file={self.folder}/instrumented.fdata"
        # BOLT looks for its run-time library beside the path that it was started by.
        bolt = Path(shutil.which("llvm-bolt-19") or "llvm-bolt-19").resolve()
        self._run(bolt, "plain", "-instrument", counts, "-o", "counting")
        self._run("./counting", "train")
        self._bolt("instrumented")

    def brstack(self) -> None:
        choices = "--bolt", "llvm-bolt-19", "-o", "brstack"
        self._run(BRSTACK, "optimize", *choices, "plain", "--", "./plain", "train")

    def timer(self, name: str = "timer", frequency: int = 4000) -> None:
        clock = "-e", "cpu-clock:u", f"-F{frequency}"
        self._run("perf", "record", *clock, "-o", "timer.data", "./plain", "train")
        samples = "-aggregate-only", "-nl", "-p", "timer.data"
        self._run("llvm-bolt-19", "plain", *samples, "-o", f"{name}.fdata")
        self._bolt(name)

    def fast_timer(self) -> None:
        self.timer("fast_timer", 25_000)

    def autofdo(self) -> None:
        self._run(BRSTACK, "record", "--", "./plain", "train")
        self._run(BRSTACK, "export", "llvm", "--binary", "plain", "-o", "counts.txt")
        counts = "--unsymbolized-profile=counts.txt"
        self._run("llvm-profgen-19", "--binary=plain", counts, "--output=sample.prof")
        use = "-fprofile-sample-use=sample.prof"
        self._run(*COMPILE, use, *self.sources, "-lm", "-o", "autofdo")

    def gcc(self) -> None:
        self._run(*GCC, *self.sources, "-lm", "-o", "gcc")

    def gcc_autofdo(self) -> None:
        self._run(BRSTACK, "record", "--", "./gcc", "train")
        self._run(BRSTACK, "export", "autofdo", "--binary", "gcc", "-o", "counts.txt")
        counts = "--profiler=text", "--profile=counts.txt"
        self._run("create_gcov", "--binary=gcc", *counts, "--gcov=gcc.afdo", "--gcov_version=1")
        # A profile turns the vectoriser on, which then crashes GCC 11 on SQLite.
        use = "-fauto-profile=gcc.afdo", "-fno-tree-vectorize"
        self._run(*GCC, *use, *self.sources, "-lm", "-o", "gcc_autofdo")

    def _bolt(self, name: str) -> None:
        options = *BOLT_OPTIONS, *RELOCATION_OPTIONS
        self._run("llvm-bolt-19", "plain", f"-data={name}.fdata", *options, "-o", name)

    def _run(self, *command: str | Path) -> None:
        time_command(command, self.folder)


def sources_of(program: str, folder: Path) -> list[str | Path]:
    if program == "sqlite":
        return [HERE / "run_sql.c", folder / "sqlite3.c", f"-I{folder}"]
    others = ("luac.c", "onelua.c", "ltests.c")
    # BOLT 19 cannot rewrite a computed goto in position-independent code.
    flags = "-DLUA_USE_POSIX", "-fno-pie", "-no-pie"
    return [*flags, *sorted(path for path in folder.glob("*.c") if path.name not in others)]


def build(folder: Path, source: Path, variants: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    make_input, train_size, timed_size = INPUTS[folder.name]
    (folder / "train").write_text(make_input(1, train_size))
    (folder / "timed").write_text(make_input(2, timed_size))
    builder = Builder(folder, sources_of(folder.name, source))
    for variant in variants:
        if not (folder / variant).exists():
            getattr(builder, variant)()
            (folder / "rounds.jsonl").unlink(missing_ok=True)


def add_rounds(folder: Path, count: int) -> list[dict[str, float]]:
    variants = [name for name in VARIANTS if (folder / name).exists()]
    answers = {subprocess.check_output([f"./{name}", "timed"], cwd=folder) for name in variants}
    if len(answers) != 1:
        raise SystemExit(f"the builds in {folder} disagree: {answers}")
    with open(folder / "rounds.jsonl", "a+") as log:
        for _ in range(count):
            random.shuffle(variants)
            times = {v: time_command([f"./{v}", "timed"], folder).cpu_seconds for v in variants}
            print(json.dumps(times), file=log)
        log.seek(0)
        return [json.loads(line) for line in log]


def difference(rounds: list[dict[str, float]], variant: str, base: str) -> str:
    """The median difference within rounds, as a share of the unprofiled build's time."""
    whole = "gcc" if base == "gcc" else "plain"
    points = [100 * (times[variant] - times[base]) / times[whole] for times in rounds]
    medians = [statistics.median(random.choices(points, k=len(points))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(medians, n=40)
    return f"{statistics.median(points):+.1f} ({low:+.1f} to {high:+.1f})"


def report(program: str, rounds: list[dict[str, float]]) -> None:
    seconds = statistics.median(times["plain"] for times in rounds)
    print(f"\n{program}: {len(rounds)} rounds, {seconds:.2f} s a run, 95% bootstrap intervals\n")
    print("| Profile | CPU time, % | Points from instrumentation |\n|---|---|---|")
    for variant, title in VARIANTS.items():
        if variant in rounds[0] and variant not in ("plain", "gcc"):
            gain = difference(rounds, variant, "gcc" if variant == "gcc_autofdo" else "plain")
            is_rival = variant in ("brstack", "timer", "fast_timer")
            gap = difference(rounds, variant, "instrumented") if is_rival else ""
            print(f"| {title} | {gain} | {gap} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    steps = parser.add_subparsers(dest="step", required=True)
    building = steps.add_parser("build")
    building.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    for program in INPUTS:
        building.add_argument(f"--{program}", type=Path, metavar="DIR")
    steps.add_parser("time").add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    for program in INPUTS:
        folder = arguments.work.resolve() / program
        if arguments.step == "time":
            if folder.exists():
                report(program, add_rounds(folder, arguments.rounds))
        elif source := getattr(arguments, program):
            build(folder, source.resolve(), arguments.variants)


if __name__ == "__main__":
    main()
