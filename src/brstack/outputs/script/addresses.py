"""Formats addresses and flag words. The compiled loops ask once for each, and keep the text."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from brstack.model.branch import ARM64_NAMES, CYCLES_SHIFT, Branch, BranchType, type_number
from brstack.model.errors import warn
from brstack.model.runs import RunBatch
from brstack.outputs.script.options import ScriptOptions
from brstack.util.text import printable

if TYPE_CHECKING:
    from brstack.symbols.space import Space
    from brstack.symbols.spaces import AddressSpaces

# Text that is made anew for each run, given its batch and index.
RunText = Callable[[RunBatch, int], bytes]

# Spells an address, given a pid and the mode that the processor was in.
AddressText = Callable[[int, int, int], bytes]
# For a pid and a tid: their text and the key of their mappings, or None if they are not wanted.
TaskText = Callable[[int, int], tuple[bytes, int] | None]

CYCLES = 0xFFFF << CYCLES_SHIFT
PRINTED_BITS = (1 << 30) - 1 | 1 << 33


def tail(flags: int) -> bytes:
    """What follows an entry's target."""
    if type_number(flags) >= len(BranchType):
        warn("some branches are of a type from a later kernel, and are shown as unknown")
    return _tail_pattern(flags & PRINTED_BITS & ~CYCLES) % ((flags & CYCLES) >> CYCLES_SHIFT)


@cache
def _tail_pattern(flags: int) -> bytes:
    branch = Branch(0, 0, flags)
    known = branch.predicted or branch.mispredicted or branch.not_taken
    prediction = ("P" if branch.predicted else "M") + "N" * branch.not_taken if known else "-"
    name = branch.type.name if branch.type else ""
    if os.uname().machine == "aarch64":
        name = ARM64_NAMES.get(branch.type, name)
    marks = "-X"[branch.in_transaction], "-A"[branch.abort]
    speculation = branch.speculation.name if branch.speculation else "-"
    return "/".join(("", prediction, *marks, "%d", name, f"{speculation} ")).encode()


class AddressFormatter:
    """Formats a sample's own address, and the frames of its call chain."""

    def __init__(
        self, fields: frozenset[str], spaces: AddressSpaces, options: ScriptOptions
    ) -> None:
        self._spaces = spaces
        self._has_offset = "symoff" in fields
        self._has_symbol = "sym" in fields
        self._has_dso = "dso" in fields
        self._has_line = "srcline" in fields
        self._options = options

    def names(self, space: Space, address: int) -> bytes:
        symbol = b""
        if self._has_symbol:
            symbol = b" " + (space.symoff if self._has_offset else space.symbol)(address)
        return b"%b (%b)" % (symbol, space.dso(address)) if self._has_dso else symbol

    def ip(self, pid: int, mode: int, address: int) -> bytes:
        space = self._space(pid, mode, address)
        return b" %16x%b%b" % (address, self.names(space, address), self.line(space, address))

    def frame(self, pid: int, mode: int, address: int) -> bytes:
        space = self._space(pid, mode, address)
        start = b"\t%16x" % space.offset(address)
        frames = space.frames(address) if self._options.inlined_frames else []
        lines = []
        for frame in frames[:-1]:
            name = b" " + frame.function.encode() if self._has_symbol else b""
            if self._has_symbol and self._has_offset:
                name += space.symoff(address).removeprefix(space.symbol(address))
            lines.append(start + name + self._source(frame.file, frame.line) + b" (inlined)\n")
        line = self._source(*frames[-1][1:3]) if frames else self.line(space, address)
        return b"".join([*lines, start, self.names(space, address), line, b"\n"])

    def line(self, space: Space, address: int, lead: bytes = b"\n  ") -> bytes:
        region = space.find(address) if self._has_line else None
        if region is None:
            return b""
        if found := space.line(address):
            return self._source(found.file, found.line, lead)
        image, offset = region.image, region.file_offset(address)
        is_module = image.binary.in_kernel and not image.path.startswith("[kernel.")
        inside = None if is_module else image.address_of(offset)
        name = printable(image.short_name).encode()
        return b"%b%b[%x]" % (lead, name, offset if inside is None else inside)

    def _space(self, pid: int, mode: int, address: int) -> Space:
        # Only a space that has been asked changes its key when the address gets mapped.
        self._spaces.of(pid).find(address)
        return self._spaces.of_ip(pid, mode, address)

    def _source(self, path: str, line: int, lead: bytes = b"\n  ") -> bytes:
        shown = path if self._options.full_source_paths else os.path.basename(path)
        return b"%b%b:%d" % (lead, shown.encode(), line) if self._has_line else b""
