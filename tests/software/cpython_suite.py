"""Runs CPython's own tests alone and under both software modes, and lists the results that differ.

    python tests/software/cpython_suite.py FOLDER [MODULE...]

It takes minutes, so it is not part of `make test`. Results already in FOLDER are kept.
"""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

RECORD = [Path(sys.executable).with_name("brstack"), "record", "--engine=software", "-o/dev/null"]
PREFIXES = {"alone": [], "bursts": [*RECORD, "--"], "exact": [*RECORD, "-c100003", "--"]}
MODULES = "test_threading", "test_signal", "test_subprocess"
OUTCOMES = "failure", "error", "skipped"


def results(folder, module, mode):
    report = folder / f"{module}.{mode}.xml"
    if not report.exists():
        command = [
            *PREFIXES[mode],
            sys.executable,
            "-m",
            "test",
            "-v",
            "--junit-xml",
            report,
            module,
        ]
        with report.with_suffix(".log").open("w") as log:
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder)
    return {
        case.get("name"): next((part.tag for part in case if part.tag in OUTCOMES), "passed")
        for case in ElementTree.parse(report).iter("testcase")
    }


def main():
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    differences = 0
    for module in sys.argv[2:] or MODULES:
        alone = results(folder, module, "alone")
        for mode in "bursts", "exact":
            recorded = results(folder, module, mode)
            differing = sorted(
                name for name in alone | recorded if alone.get(name) != recorded.get(name)
            )
            print(f"{module}, {mode}: {len(alone)} tests, {len(differing)} differ", flush=True)
            for name in differing:
                print(f"  {name}: {alone.get(name)} alone, {recorded.get(name)} recorded")
            differences += len(differing)
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main())
