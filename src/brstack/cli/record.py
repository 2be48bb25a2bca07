"""`brstack record`: sample a program's branch stacks into perf.data."""

import argparse
import sys

from brstack.api.record_job import Job, run_job
from brstack.cli.command_options import add_cache_option, cache_of, command_of
from brstack.cli.emulator_options import add_emulator_options, with_emulator_options
from brstack.cli.lists import numbers
from brstack.cli.terminal import note
from brstack.engines.choose import ENGINE_NAMES
from brstack.engines.common.request import Request
from brstack.model.filters import BranchFilter

EXAMPLES = """
brstack record -- ./app input             # bursts, at little cost
brstack record -c 10007 -- gzip -k big    # exact and repeatable
brstack record -g -- ./app                # with call stacks
brstack record -j any_call,u -- ./app     # only calls
brstack record -p 1234 --duration 30      # a running process
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "brstack record [OPTIONS] [-p PID] [-- COMMAND...]"
    add = parser.add_argument
    add("-o", "--output", default="perf.data", metavar="FILE", help="`-` is standard output")
    which = parser.add_mutually_exclusive_group().add_argument
    which("-b", "--branch-any", action="store_true", help="every taken branch (the default)")
    which("-j", "--branch-filter", default="any", metavar="LIST", help="such as any_call,cond,u")
    add("-F", "--freq", type=int, metavar="HZ", help="bursts, or samples, per CPU-second")
    add("-c", "--count", type=int, metavar="N", help="sample after every N-th taken branch")
    add("-g", "--call-graph", action="store_true", help="give each sample its call stack")
    add("--depth", type=int, metavar="N", help="the most branches in a sample (32)")
    add("-p", "--pid", type=numbers, default=(), metavar="PID,...", help="running processes")
    add("--no-inherit", action="store_true", help="leave out their descendants, or the command's")
    add("-a", "--all-cpus", action="store_true", help="everything that runs (hardware only)")
    add("-e", "--event", help="what triggers a sample (hardware only)")
    add("--duration", type=float, metavar="SECONDS", help="stop recording after this long")
    add("--engine", choices=ENGINE_NAMES, default="auto")
    add("-B", "--no-buildid", action="store_true", help="leave build ids out")
    add_cache_option(parser)
    add(
        "--switch-output",
        nargs="?",
        const="signal",
        metavar="WHEN",
        help="start a new file at a size (100M), after a time (30s) or on SIGUSR2 (signal)",
    )
    add("--switch-max-files", type=int, metavar="N", help="keep only the newest N files")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    add_emulator_options(parser)
    add("command", nargs=argparse.REMAINDER, help="with -p or -a, it only sets the duration")


def run(arguments: argparse.Namespace) -> int:
    request = Request(
        command=command_of(arguments),
        branch_filter=BranchFilter.parse(arguments.branch_filter),
        period=arguments.count,
        frequency=arguments.freq,
        depth=arguments.depth,
        pids=arguments.pid,
        inherit=not arguments.no_inherit,
        all_cpus=arguments.all_cpus,
        event=arguments.event,
        duration=arguments.duration,
        call_graph=arguments.call_graph,
    )
    job = Job(
        with_emulator_options(request, arguments),
        arguments.output,
        arguments.engine,
        not arguments.no_buildid,
        arguments.switch_output,
        arguments.switch_max_files,
        tuple(sys.argv),
        cache_of(arguments),
    )
    notify = (lambda text: None) if arguments.quiet else note
    result = run_job(job, notify)
    where = result.path if len(result.paths) == 1 else f"{len(result.paths)} files"
    where = "standard output" if where == "-" else where
    accuracy = str(result.accuracy)
    notify(
        f"the {result.engine} engine wrote {result.samples:,} samples "
        f"({result.size / 1e6:.2f} MB) to {where}" + (f"; {accuracy}" if accuracy else "")
    )
    return result.status
