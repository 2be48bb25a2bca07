"""Times `export bolt` and `perf2bolt --pa` beside perf2bolt reading the recording itself.

    python benchmarks/optimising/export_speed.py --perf2bolt /usr/lib/llvm-19/bin/perf2bolt \\
        small.data ./small large.data ./large

Without --perf2bolt it times only the exports, side by side.
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from pairs import BRSTACK, Command, compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", metavar="RECORDING BINARY")
parser.add_argument("--perf2bolt", action="append", default=[])
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()
subjects = list(zip(arguments.files[::2], arguments.files[1::2], strict=True))

with tempfile.TemporaryDirectory() as folder:
    counts, profile = f"{folder}/counts", f"{folder}/fdata"
    exports: dict[str, Command] = {}
    for recording, binary in subjects:
        export = [BRSTACK, "export", "bolt", "-i", recording, "--binary", binary, "-o", counts]
        exports[recording] = export
        for tool in arguments.perf2bolt:
            after = [tool, binary, "--pa", "-p", counts, "-o", profile]
            commands: dict[str, Command] = {
                "export, then perf2bolt --pa": f"{shlex.join(export)} && {shlex.join(after)}",
                "perf2bolt": [tool, binary, "-p", recording, "-o", profile],
            }
            print(f"\n{recording}, {tool}\n\n{compare(commands, arguments.rounds)}", flush=True)
    alone = compare(exports, arguments.rounds)

print(f"\nThe export alone\n\n{alone}\n")
for recording in exports:
    megabytes = Path(recording).stat().st_size / 1e6
    rate = megabytes / alone.seconds(recording).median
    print(f"{recording}: {megabytes:.0f} MB, {rate:.0f} MB/s")
