"""`brstack diff --first`: find where two traces part."""

import argparse

from brstack.cli.lists import numbers
from brstack.cli.symbol_options import symbol_options
from brstack.model.errors import UsageError
from brstack.profile.selection import Only


def add_first_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for two complete traces").add_argument
    add("--first", dest="wants_first", action="store_true", help="the first branch that differs")
    add(
        "--tid",
        type=numbers,
        metavar="A,B",
        help="with --first, a thread of each (default: the first)",
    )


def run_first(arguments: argparse.Namespace) -> int:
    from brstack.api.first_difference import first_difference

    if not arguments.wants_first:
        raise UsageError("--tid is for --first")
    is_ranked = arguments.sort or arguments.view or arguments.exclusive
    if is_ranked or arguments.fail_above is not None or arguments.format == "csv":
        raise UsageError("--first gives one branch: it takes --tid, -d, -S and --format json")
    if arguments.tid is not None and len(arguments.tid) != 2:
        raise UsageError("give --tid a thread of each trace, such as 1234,5678")
    paths = arguments.first, arguments.second
    only = Only(dsos=arguments.dsos, functions=arguments.symbols)
    tids = arguments.tid and (arguments.tid[0], arguments.tid[1])
    parting = first_difference(*paths, tids=tids, only=only, symbols=symbol_options(arguments))
    print(parting.to_json() if arguments.format == "json" else parting)
    return 0
