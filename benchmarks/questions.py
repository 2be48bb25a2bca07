"""Times the answers to a trace's three questions, on traces of about 100 million branches.

    python benchmarks/questions.py FOLDER [--rounds 3] [--scale 1] [NAME...]

With `--against COMMAND`, it instead times `trace` itself beside that other brstack's.
"""

import argparse
import os
import resource
import subprocess
from pathlib import Path

import workloads
from pairs import BRSTACK, compare

CRASHES = Path(__file__).parents[1] / "tests/traces/programs/crashes.c"
# These scales give 100 million branches, and 125 million for python3.
SCALES = {"calls": 1, "sqlite3": 0.0375, "python3": 0.06}

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("names", nargs="*")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--scale", type=float, default=1)
parser.add_argument("--against")
parser.add_argument("--only", help="time only the answers whose commands hold this")
arguments = parser.parse_intermixed_args()
folder = arguments.folder.absolute()
folder.mkdir(exist_ok=True)
os.environ["PYTHONHASHSEED"] = "0"
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def program(name):
    if name != "calls":
        return workloads.command(name, folder, SCALES[name] * arguments.scale)
    # A loop of calls to a function of four instructions, and then a crash.
    flags = "-O2", "-g", "-pthread", "-fno-optimize-sibling-calls"
    subprocess.run(["cc", *flags, CRASHES, "-o", folder / "crashes"], check=True)
    return [folder / "crashes", "store", str(int(33_400_000 * arguments.scale))]


def time_answers(name):
    path = folder / f"{name}-{arguments.scale:g}.trace"
    if not path.exists():
        subprocess.run(
            [BRSTACK, "trace", "-o", path, "--", *program(name)], stdout=subprocess.DEVNULL
        )
    # A trace is compared with itself, so that neither can be left before its end.
    answers = {
        words: [BRSTACK, *words.split(), *([path, path] if "diff" in words else ["-i", path])]
        for words in ("calls --backtrace", "insns --range=-20:", "calls --summary", "diff --first")
        if (arguments.only or "") in words
    }
    result = compare(answers, arguments.rounds, folder)
    for words in answers:
        print(
            f"| {name} | `{words}` | {result.seconds(words)} | {result.peak_mb(words):.0f} |",
            flush=True,
        )


def time_tracing(name):
    words = "trace", "--engine=software", "-o", "all.trace", "--"
    command = workloads.command(name, folder, arguments.scale)
    commands = {each: [each, *words, *command] for each in (arguments.against, BRSTACK)}
    tidy = lambda: (folder / "all.trace").unlink(missing_ok=True)  # noqa: E731
    result = compare(commands, arguments.rounds, folder, tidy)
    print(f"| {name} | {result.ratio(BRSTACK, arguments.against)} |", flush=True)


for each in arguments.names or (workloads.NAMES if arguments.against else SCALES):
    (time_tracing if arguments.against else time_answers)(each)
