"""What `record`, `trace` and `count` share: the command to run, and the cache for its binaries."""

import argparse


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-N", "--no-buildid-cache", action="store_true", help="copy no binaries to ~/.debug"
    )


def cache_of(arguments: argparse.Namespace) -> str:
    from brstack.symbols.build_id_cache import cache_root

    return "" if arguments.no_buildid_cache else cache_root()


def command_of(arguments: argparse.Namespace) -> tuple[str, ...]:
    words = arguments.command
    return tuple(words[1:] if words[:1] == ["--"] else words)
