"""`brstack buildid-list`: list the build ids in a recording."""

import argparse
import contextlib

from brstack.api.open import Recording
from brstack.cli.input_option import add_input_option, input_path
from brstack.model.errors import FormatError
from brstack.model.events import Mapping
from brstack.symbols.elf import Elf
from brstack.util.text import printable

EXAMPLES = """
brstack buildid-list -i perf.data
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_input_option(parser)


def run(arguments: argparse.Namespace) -> int:
    path = input_path(arguments)
    # perf gives a binary's own id, too.
    with contextlib.suppress(OSError, FormatError), Elf.open(path) as elf:
        print(elf.build_id.hex())
        return 0
    with Recording(path) as recording:
        in_mappings = []
        # A pipe has its table among its records, and `--buildid-mmap` leaves the table out.
        if recording.description.format != "perf.data" or not recording.description.build_ids:
            mappings = (event for event in recording.events() if isinstance(event, Mapping))
            in_mappings = [(each.path, each.build_id) for each in mappings if each.build_id]
        for name, build_id in dict.fromkeys(
            [*recording.description.build_ids.items(), *in_mappings]
        ):
            print(f"{build_id.hex():40} {printable(name)}")
    return 0
