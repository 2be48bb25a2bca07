"""Checks source lines against llvm-symbolizer's, and times the commands that read DWARF.

python benchmarks/symbols.py agree BINARY...
python benchmarks/symbols.py time RECORDING FUNCTION
"""

import argparse
import json
import os
import random
import subprocess
from collections import Counter
from collections.abc import Iterator

from pairs import BRSTACK, compare

from brstack.symbols.elf import Elf
from brstack.symbols.lines import LineTable
from brstack.symbols.options import DEFAULT_OPTIONS

_FIELDS = {
    "function": "FunctionName",
    "file": "FileName",
    "line": "Line",
    "discriminator": "Discriminator",
    "first_line": "StartLine",
}


def sampled_addresses(elf: Elf, count: int) -> list[int]:
    text = elf.section(".text")
    return random.Random(0).sample(range(text.address, text.address + text.size), count)


def differences(binary: str, count: int) -> Iterator[tuple[int, str, object, object]]:
    """Each address, with what differs first there or why nothing does, and both values."""
    with Elf.open(binary) as elf:
        addresses = sampled_addresses(elf, count)
        table = LineTable(elf, DEFAULT_OPTIONS, bytes)
    listed = subprocess.run(["nm", "--defined-only", binary], capture_output=True, text=True).stdout
    symbols = {line.split(maxsplit=2)[-1] for line in listed.splitlines()}
    command = "llvm-symbolizer-19", "--output-style=JSON", "--no-demangle", "--obj", binary
    asked = "".join(f"{address:#x}\n" for address in addresses)
    answers = subprocess.run(command, input=asked, capture_output=True, text=True, check=True)
    for address, answer in zip(addresses, answers.stdout.splitlines(), strict=True):
        ours, theirs = table.frames(address), json.loads(answer)["Symbol"]
        # Without a row in the line table, llvm-symbolizer still names a symbol and its file.
        if not ours and not theirs[0]["Line"]:
            yield address, "equal: no line", None, None
        elif len(ours) != len(theirs):
            yield address, "depth of inlining", ours, theirs
        else:
            yield address, *_first_difference(ours, theirs, symbols)


def _first_difference(ours: list, theirs: list[dict], symbols: set[str]) -> tuple:
    for frame, wanted in zip(ours, theirs, strict=True):
        for field, key in _FIELDS.items():
            found, expected = getattr(frame, field), wanted[key]
            if field == "file":
                found, expected = os.path.normpath(found), os.path.normpath(expected)
            # Both tools name the outermost function from the symbol table, not from DWARF.
            is_symbol = field == "function" and wanted is theirs[-1] and expected in symbols
            if found != expected and not is_symbol:
                return field, found, expected
    return "equal", None, None


def agree(arguments: argparse.Namespace) -> None:
    for binary in arguments.binaries:
        counts: Counter[str] = Counter()
        for address, kind, ours, theirs in differences(binary, arguments.count):
            counts[kind] += 1
            if not kind.startswith("equal") and counts[kind] <= 3:
                print(f"  {address:#x}, {kind}: {ours}, but llvm-symbolizer has {theirs}")
        print(binary, dict(counts))


def time(arguments: argparse.Namespace) -> None:
    common = "-i", arguments.recording
    commands = {
        "report": [BRSTACK, "report", *common, "--sort", "srcline_from"],
        "annotate": [BRSTACK, "annotate", *common, arguments.function],
    }
    if arguments.perf:
        commands["perf"] = [arguments.perf, "report", *common, "--stdio", "--sort", "srcline_from"]
    print(compare(commands, arguments.rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    jobs = parser.add_subparsers(required=True)
    job = jobs.add_parser("agree")
    job.add_argument("binaries", nargs="+", help="programs or debug files")
    job.add_argument("--count", type=int, default=10_000)
    job.set_defaults(run=agree)
    job = jobs.add_parser("time")
    job.add_argument("recording")
    job.add_argument("function")
    job.add_argument(
        "--perf", default=os.environ.get("BRSTACK_PERF", "perf"), help="or '' for none"
    )
    job.add_argument("--rounds", type=int, default=3)
    job.set_defaults(run=time)
    options = parser.parse_args()
    options.run(options)
