"""`brstack doctor`: prints what this machine can record, and how to mend what it cannot."""

import argparse
import os
import textwrap

from brstack.api.doctor import Finding, doctor
from brstack.engines.choose import choose
from brstack.engines.common.request import Request
from brstack.model.errors import BrstackError

EXAMPLES = """
brstack doctor
"""

_SUBJECT_WIDTH = 24


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The status is 0 if some engine can record a command, and otherwise 1."


def run(arguments: argparse.Namespace) -> int:
    findings = doctor()
    system = os.uname()
    print(f"{system.machine}, Linux {system.release}")
    for area in dict.fromkeys(finding.area for finding in findings):
        print(f"\n{area}" if area == "tools" else f"\n{area} engine")
        for _, subject, works, detail in (f for f in findings if f.area == area):
            head = f"  {subject:{_SUBJECT_WIDTH}}{'yes' if works else 'no':5}"
            lines = textwrap.wrap(detail, 100 - len(head), break_on_hyphens=False)
            print((head + f"\n{' ' * len(head)}".join(lines)).rstrip())
    options = _working_options(findings, system.machine)
    if not options:
        print("\nNothing can record.")
    elif (default := _default_engine()) in options:
        print(f"\n`brstack record` will use the {default} engine.")
    else:
        print(f"\nTo record, give `brstack record --engine {options[0]}`.")
    return 0 if options else 1


def _working_options(findings: list[Finding], machine: str) -> list[str]:
    """What may follow `--engine`, to record one of this machine's own programs."""
    extra = {"user code": "", "exact mode (-c)": " -c N", f"{machine} programs": ""}
    return [f.area + extra[f.subject] for f in findings if f.works and f.subject in extra]


def _default_engine() -> str:
    try:
        return choose(Request(command=("true",)), "auto", lambda note: None).NAME
    except BrstackError:
        return ""
