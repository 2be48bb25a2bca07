"""`brstack doctor`"""

import argparse
import os
import textwrap

from brstack.api.doctor import doctor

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
    native = (
        f for f in findings if f.area != "emulator" or f.subject == f"{system.machine} programs"
    )
    engine = next((f.area for f in native if f.works and f.area != "tools"), None)
    if engine == "emulator":
        print("\nOnly `brstack record --engine emulator` can record.")
    elif engine:
        print(f"\n`brstack record` will use the {engine} engine.")
    else:
        print("\nNothing can record.")
    return 0 if engine else 1
