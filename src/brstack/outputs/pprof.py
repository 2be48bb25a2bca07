"""Writes call stacks as pprof's protocol buffer, with names and source lines filled in."""

from collections.abc import Iterator
from functools import lru_cache

from brstack.outputs.protobuf import field, heading, varint
from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.stacks import CUT_NAME
from brstack.symbols.lines import Frame
from brstack.util.numbering import Numbering
from brstack.util.rows import ALL_BITS
from brstack.util.text import printable

# The numbers of the fields of a Profile, in pprof's profile.proto.
_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = range(1, 7)
_COMMENT = 13


class Pprof:
    """One profile's fields. Those of its `tables` are known once its `samples` have been taken."""

    def __init__(self, functions: FunctionProfile) -> None:
        assert functions.stacks is not None
        self._functions, self._stacks = functions, functions.stacks
        self._string: Numbering[str] = Numbering()
        self._string("")
        # Each is a name, a file and a first line. Ids count from 1.
        self._described: Numbering[tuple[str, str, int]] = Numbering()

    def samples(self) -> Iterator[bytes]:
        """A location's id is its frame's number plus one. The command is a label."""
        stacks, key = self._stacks, field(1, self._string("comm"))
        ids, labels = [], []
        for number, frame in enumerate(stacks.frames):
            is_command = isinstance(frame, str)
            ids.append(b"" if is_command else varint(number + 1))
            labels.append(field(3, key, field(2, self._string(str(frame)))) if is_command else b"")

        # There may be millions of stacks, but few of them differ in more than their path.
        @lru_cache(1 << 16)
        def around(size: int, outermost: int, weight: int, samples: int) -> tuple[bytes, bytes]:
            values = varint(samples) + varint(weight) if stacks.event else varint(weight)
            head, tail = heading(1, size), field(2, values) + labels[outermost]
            return heading(_SAMPLE, len(head) + size + len(tail)) + head, tail

        for path, outermost, weight, samples in stacks.tree.stacks(ids, True):
            yield path.join(around(len(path), outermost, weight, samples))

    def tables(self) -> Iterator[bytes]:
        stacks, string = self._stacks, self._string
        types = [("instructions", "count")]
        if event := stacks.event:
            types = [("samples", "count"), (printable(event.name), "count")]
            types[1] = ("cpu", "nanoseconds") if stacks.is_time else types[1]
        for kind, unit in types:
            yield field(_SAMPLE_TYPE, field(1, string(kind)), field(2, string(unit)))
        yield field(_COMMENT, string(f"Shares are of {stacks.basis}"))
        yield from self._mappings()
        yield from self._locations()
        for number, (name, file, line) in enumerate(self._described.values, 1):
            parts = field(2, string(name)), field(4, string(file)), field(5, line)
            yield field(_FUNCTION, field(1, number), *parts)
        yield from (field(_STRING, text) for text in string.values)

    def _mappings(self) -> Iterator[bytes]:
        """One that covers everything says that the addresses are the binary's own."""
        binaries = self._functions.symbolizer.binaries
        used = {function.binary for function in self._functions.frame_functions if function}

        def is_library(number: int) -> tuple[bool, int]:
            return not binaries[number].path.startswith("/") or ".so" in binaries[
                number
            ].path, number

        # pprof takes the first for the program.
        for number in sorted(used, key=is_library):
            path, build_id = printable(binaries[number].path), binaries[number].build_id.hex()
            names = field(5, self._string(path)), field(6, self._string(build_id))
            is_resolved = (field(flag, 1) for flag in range(7, 11))
            yield field(_MAPPING, field(1, number + 1), field(3, ALL_BITS), *names, *is_resolved)

    def _locations(self) -> Iterator[bytes]:
        functions = self._functions
        different = list({each: None for each in functions.frame_functions if each})
        names = dict(zip(different, functions.names(different), strict=True))
        frames = zip(self._stacks.frames, functions.frame_functions, strict=True)
        for number, (frame, function) in enumerate(frames, 1):
            if frame is None:
                yield field(_LOCATION, field(1, number), self._line(Frame(CUT_NAME, "", 0)))
            elif function and isinstance(frame, tuple):
                lines = map(self._line, self._inlined(function, frame[1], names[function]))
                place = field(2, function.binary + 1), field(3, functions.address(*frame))
                yield field(_LOCATION, field(1, number), *place, *lines)

    def _inlined(self, function: Function, offset: int, name: str) -> list[Frame]:
        """Innermost first. A trace's frames are whole functions, with no line."""
        image = self._functions.symbolizer.image(function.binary)
        if not function.symbol:
            name = f"{name} ({self._functions.symbolizer.dso(function.binary)})"
        *inner, outer = image.frames(offset) or [Frame("", "", 0)]
        if self._stacks.event is None:
            return [outer._replace(function=name, line=0)]
        return [*(each for each in inner if each.function), outer._replace(function=name)]

    def _line(self, frame: Frame) -> bytes:
        number = self._described((frame.function, frame.file, max(frame.first_line, 0)))
        return field(4, field(1, number + 1), field(2, max(frame.line, 0)))
