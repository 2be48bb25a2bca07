"""`brstack script`: print a recording's samples as perf does."""

import argparse
import re
from collections.abc import Iterator, Sequence

from brstack.api.script import SHOWN_EVENTS, script
from brstack.cli.input_option import add_input_option, input_path
from brstack.cli.lists import add_repeatable, numbers
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.outputs.script.fields import ALL_FIELDS

EXAMPLES = """
brstack script -F brstacksym | head
brstack script -F pid,time,brstack -j any_call
perf record -b -o - -- ./app | brstack script
"""

_PASSED_ON = "fields branch_filter time max_stack inline full_source_path jobs"
_MOST_CPUS = 1 << 16


def rewrite(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `-F -period` for an option."""
    result: list[str] = []
    for word in words:
        if result[-1:] in (["-F"], ["--fields"]):
            result[-1] = f"--fields={word}"
        else:
            result.append(word)
    return result


def configure(parser: argparse.ArgumentParser) -> None:
    add_input_option(parser)
    add = parser.add_argument
    text = f"what to print, or +field and -field to amend the default: {', '.join(ALL_FIELDS)}"
    add_repeatable(parser, "-F", "--fields", dest="fields", metavar="LIST", help=text)
    add(
        "-j",
        "--branch-filter",
        metavar="LIST",
        help="keep only these branches; with save_type, find missing types from the binaries",
    )
    for kind, events in SHOWN_EVENTS.items():
        what = ", ".join(event.__name__.lower() for event in events)
        add(f"--show-{kind}-events", action="store_true", help=f"also print {what} records")
    add("--ns", action="store_true", help="print times to the nanosecond")
    add("-G", "--hide-call-graph", action="store_true", help="print the ip, not the call chain")
    add("--max-stack", type=int, default=127, metavar="N", help="the most frames of a call chain")
    add("--inline", action=argparse.BooleanOptionalAction, help="add inlined frames to call chains")
    add("--full-source-path", action="store_true", help="print srcline with its folder")
    add(
        "--jobs",
        type=int,
        metavar="N",
        help="how many processes share a large file (default: up to 3)",
    )
    add("--no-itrace", action="store_true", help=argparse.SUPPRESS)
    add = parser.add_argument_group("selection").add_argument
    add("--pid", type=numbers, default=(), metavar="LIST", help="only these processes")
    add("--tid", type=numbers, default=(), metavar="LIST", help="only these threads")
    add("-c", "--comms", default="", metavar="LIST", help="only threads of these names")
    add("-C", "--cpu", type=cpu_list, default=(), metavar="LIST", help="such as 0,4-7")
    add("--time", metavar="SPANS", help="START,STOP in seconds; or 10%%/2; or 0%%-10%%")
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    script(
        input_path(arguments),
        pids=arguments.pid,
        tids=arguments.tid,
        comms=filter(None, arguments.comms.split(",")),
        cpus=arguments.cpu,
        show_events=[kind for kind in SHOWN_EVENTS if getattr(arguments, f"show_{kind}_events")],
        nanoseconds=arguments.ns,
        call_chains=not arguments.hide_call_graph,
        symbols=symbol_options(arguments),
        **{name: getattr(arguments, name) for name in _PASSED_ON.split()},
    )
    return 0


def cpu_list(text: str) -> Iterator[int]:
    spans = [numbers(re.sub(r"(?<=\d)-", ",", word)) for word in text.split(",")]
    return (cpu for span in spans for cpu in range(span[0], min(span[-1] + 1, _MOST_CPUS)))
