"""Lists executed instructions."""

from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache

from brstack.execution.endings import NamedSignal, ProcessEnd
from brstack.execution.replay import ExecutedPiece, Execution
from brstack.model.events import TraceError
from brstack.model.runs import STOPS
from brstack.symbols.blocks import ProcessImage
from brstack.symbols.space import Space
from brstack.util.text import printable
from brstack.util.transducer import Transducer, counter_mark

Write = Callable[[bytes], object]
_NUMBER = b"    " + counter_mark(1)


def address_arrays(execution: Execution) -> Iterator["array[int]"]:
    execution = execution.without_gaps()
    found: list[bytes] = []
    spans = execution.spans
    copier = Transducer(lambda _, item: (0, bytes(array("Q", spans[item].addresses))), found.append)
    for steps in execution:
        if isinstance(steps, ExecutedPiece):
            copier.feed(steps.numbers)
            yield from (array("Q", data) for data in found)
            found.clear()


def print_addresses(execution: Execution, write: Write) -> None:
    execution = execution.without_gaps()

    def lines(state: int, item: int) -> tuple[int, bytes]:
        addresses = execution.spans[item].addresses
        return 0, b"%#x\n" * len(addresses) % tuple(addresses)

    printer = Transducer(lines, write)
    for steps in execution:
        if isinstance(steps, ExecutedPiece):
            printer.feed(steps.numbers)


def heading(execution: Execution, tid: int) -> bytes:
    return f"thread {tid} ({printable(execution.images.spaces.comm(tid))})\n".encode()


def print_listing(execution: Execution, write: Write, source_lines: bool = False) -> None:
    """Numbered instructions, under a line that says where each group of them is."""
    groups: dict[object, int] = {}

    @lru_cache(maxsize=1 << 16)
    def describe(
        table: ProcessImage, space: Space, at: int, code: bytes
    ) -> tuple[int, bytes, bytes]:
        found = space.line(at) if source_lines else None
        source = f" at {found.file.rpartition('/')[2]}:{found.line}" if found else ""
        binary = space.dso(at).rpartition(b"/")[2]
        symoff = space.symoff(at)
        group = groups.setdefault((binary, symoff.rpartition(b"+")[0], source), len(groups) + 1)
        place = b"  %b`%b%b\n" % (binary, symoff, printable(source).encode())
        text = table.decoder.text(code, at).encode()
        return group, place, b"%b: %#018x    %b\n" % (_NUMBER, at, text)

    def lines(group: int, item: int) -> tuple[int, bytes]:
        span, parts = execution.spans[item], []
        for at, size in zip(span.addresses, span.sizes, strict=True):
            code = span.code[at - span.start : at - span.start + size]
            own, place, line = describe(span.table, span.space, at, code)
            parts += [line] if own == group else [place, line]
            group = own
        if span.error:
            group, parts = 0, [*parts, _error(span.error)]
        return group, b"".join(parts)

    printer, tid = Transducer(lines, write, counts=True), None

    def begin(own: int) -> None:
        nonlocal tid
        if own != tid:
            tid, printer.state = own, 0
            write(heading(execution, own))

    def note(what: NamedSignal | ProcessEnd) -> None:
        printer.state = 0
        if isinstance(what, ProcessEnd):
            write(f"    (end) {what}\n".encode())
            return
        begin(what.tid)
        if what.is_fault and not what.came_from:
            place = what.place if source_lines else what.place._replace(file="")
            write(f"  {place}\n    fault: {place.address:#018x}    {what.instruction}\n".encode())
        write(f"    (signal) {what}\n".encode())

    execution.on_signal = note
    for item in execution:
        if not isinstance(item, ExecutedPiece | TraceError):
            continue
        begin(item.piece.tid if isinstance(item, ExecutedPiece) else item.tid)
        if isinstance(item, TraceError):
            write(_error(item.message))
            printer.state = 0
            continue
        printer.counter = item.first - execution.origin
        printer.feed(item.numbers)
        if item.piece.flags & STOPS and item.numbers:
            write(b"    (tracing stopped)\n")


def _error(message: str) -> bytes:
    return f"    (error) {printable(message)}\n".encode()
