"""`brstack merge`: sum many recordings into one profile."""

import argparse
import sys

from brstack.api.merge import merge
from brstack.cli.terminal import note

EXAMPLES = """
brstack merge recordings/ -o fleet.brprof
find . -name '*.data' | brstack merge --files-from -
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="FILE", help="recordings, merged profiles, or folders of them")
    add("-i", "--input", action="append", default=[], metavar="FILE", help="the same as FILE")
    add("--files-from", metavar="LIST", help="a file that names one input a line; - is stdin")
    add("-o", "--output", default="merged.brprof", metavar="FILE", help="(default: merged.brprof)")
    add("-j", "--jobs", type=int, metavar="N", help="local processes (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster instead")


def run(arguments: argparse.Namespace) -> int:
    paths = arguments.paths + arguments.input
    if arguments.files_from:
        source = sys.stdin.fileno() if arguments.files_from == "-" else arguments.files_from
        with open(source, encoding="utf-8-sig", errors="surrogateescape") as listing:
            paths += filter(None, map(str.strip, listing))
    result = merge(paths, arguments.output, jobs=arguments.jobs, scheduler=arguments.scheduler)
    for path, reason in result.repeats:
        note(f"skipped {path}: {reason}")
    for path, reason in result.failures:
        note(f"left out {path}: {reason}")
    if result.merged:
        total = len(result.merged) + len(result.repeats) + len(result.failures)
        profile = result.profile
        size = (
            f"{profile.samples} samples"
            if profile.instructions is None
            else f"{profile.instructions} instructions"
        )
        note(
            f"merged {len(result.merged)} of {total} files into "
            f"{arguments.output}: {size}, {profile.branches} branches"
        )
    else:
        note(f"nothing to merge, so {arguments.output} was not written")
    return 1 if result.failures else 0
