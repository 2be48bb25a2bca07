"""Writes layers in Chrome's JSON trace format, as LLDB's `thread trace export ctf` did."""

import json
from collections.abc import Callable
from functools import partial

from brstack.execution.layers import Layer, instruction_layer, layers_from
from brstack.execution.replay import Execution
from brstack.model.errors import UsageError
from brstack.util.transducer import Transducer, counter_mark

MOST_EVENTS = 5_000_000
_EVENT = b',\n{"name":%b,"ph":"X","pid":%d,"ts":%b,"dur":%d%b}'
_METADATA = b',"args":{"Metadata":{"Number of Instructions":%d,"Functions":%b}}'


def write_ctf(
    execution: Execution,
    write: Callable[[bytes], object],
    wanted: Callable[[int], bool],
    most_events: int = MOST_EVENTS,
) -> int:
    """Writes the layers whose numbers are wanted, and returns how many events that is."""

    def check(events: int) -> None:
        if events > most_events:
            raise UsageError(
                f"that is over {most_events:,} events, more than viewers can open: take fewer "
                "with --layers (such as `1-`) and --range (such as `0:1M`), or raise --max-events"
            )

    chosen, total, number = {}, 0, 0
    first = instruction_layer(execution, check if wanted(0) else None)
    for number, layer in enumerate(layers_from(first)):
        if wanted(number):
            chosen[number] = layer
            check(total := total + layer.units)
    if not chosen:
        raise UsageError(f"this trace has only layers 0 to {number}")
    is_open = False

    def emit(events: bytes) -> None:
        nonlocal is_open
        write(events if is_open else b"[" + events[1:])
        is_open = True

    for number, layer in chosen.items():
        printer = Transducer(partial(_events, layer, number), emit, counts=True)
        printer.counter = execution.within.start - execution.origin
        layer.feed(printer)
    write(b"\n]\n" if is_open else b"[]\n")
    return total


def _events(layer: Layer, number: int, state: int, item: int) -> tuple[int, bytes]:
    if not number:
        units = (b'"%#x"' % address for address in layer.ids_of(item))
        return 0, b"".join(_EVENT % (name, 0, counter_mark(1), 1, b"") for name in units)
    block = layer.block_of(item, 0, 1)
    calls = json.dumps([f"({name}: {count})" for name, count in block.calls]).encode()
    size, name = block.instructions, json.dumps(block.name).encode()
    return 0, _EVENT % (name, number, counter_mark(size), size, _METADATA % (size, calls))
