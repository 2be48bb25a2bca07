"""The text of each distinct address and flag word. The printer asks once, and keeps the answer."""

import os
from collections.abc import Callable

from brstack.model.branch import ARM64_NAMES, TYPE_SHIFT, Branch, BranchType, type_number
from brstack.model.errors import warn
from brstack.model.text import printable
from brstack.outputs.script.options import ScriptOptions
from brstack.symbols.space import Space

Speller = Callable[[Space, int], bytes]


def outcome(flags: int) -> bytes:
    """What lies between an entry's target and its cycles."""
    branch = Branch(0, 0, flags)
    known = branch.predicted or branch.mispredicted or branch.not_taken
    prediction = ("P" if branch.predicted else "M") + "N" * branch.not_taken if known else "-"
    return f"/{prediction}/{'-X'[branch.in_transaction]}/{'-A'[branch.abort]}/".encode()


def kind(bits: int) -> bytes:
    """What follows an entry's cycles, given the flag word's bits from its type upwards."""
    branch = Branch(0, 0, bits << TYPE_SHIFT)
    if type_number(branch.flags) >= len(BranchType):
        warn("some branches are of a type from a later kernel, and are shown as unknown")
    name = branch.type.name if branch.type else ""
    if os.uname().machine == "aarch64":
        name = ARM64_NAMES.get(branch.type, name)
    return f"/{name}/{branch.speculation.name if branch.speculation else '-'} ".encode()


def branch_end(fields: frozenset[str]) -> Speller | None:
    """Spells a source or a target. None stands for bare addresses, which need no look-up."""
    spell: Speller
    if "brstack" in fields:
        if "dso" not in fields:
            return None
        spell = _address
    else:
        spell = Space.symoff if "brstacksym" in fields else _offset
    if "dso" not in fields:
        return spell
    return lambda space, address: b"%b(%b)" % (spell(space, address), space.dso(address))


def _address(_space: Space, address: int) -> bytes:
    return b"0x%x" % address


def _offset(space: Space, address: int) -> bytes:
    return b"0x%x" % space.offset(address)


class Places:
    """Spells a sample's own address, and the frames of its call chain."""

    def __init__(self, fields: frozenset[str], options: ScriptOptions) -> None:
        self._symbol = Space.symoff if "symoff" in fields else Space.symbol
        self._has_symbol = "sym" in fields
        self._has_dso = "dso" in fields
        self._has_line = "srcline" in fields
        self._options = options

    def names(self, space: Space, address: int) -> bytes:
        symbol = b" " + self._symbol(space, address) if self._has_symbol else b""
        return b"%b (%b)" % (symbol, space.dso(address)) if self._has_dso else symbol

    def ip(self, space: Space, address: int) -> bytes:
        return b" %16x%b%b" % (address, self.names(space, address), self.line(space, address))

    def frame(self, space: Space, address: int) -> bytes:
        start = b"\t%16x" % space.offset(address)
        frames = space.frames(address) if self._options.inlined_frames else []
        lines = []
        for frame in frames[:-1]:
            name = b" " + frame.function.encode() if self._has_symbol else b""
            if self._has_symbol and self._symbol is Space.symoff:
                name += space.symoff(address).removeprefix(space.symbol(address))
            lines.append(start + name + self._source(frame.file, frame.line) + b" (inlined)\n")
        line = self._source(*frames[-1][1:]) if frames else self.line(space, address)
        return b"".join([*lines, start, self.names(space, address), line, b"\n"])

    def line(self, space: Space, address: int, lead: bytes = b"\n  ") -> bytes:
        region = space.find(address) if self._has_line else None
        if region is None:
            return b""
        if frames := space.frames(address):
            return self._source(frames[0].file, frames[0].line, lead)
        image, position = region.image, region.position(address)
        is_module = image.binary.in_kernel and not image.path.startswith("[kernel.")
        inside = None if is_module else image.address_of(position)
        name = printable(image.short_name).encode()
        return b"%b%b[%x]" % (lead, name, position if inside is None else inside)

    def _source(self, path: str, line: int, lead: bytes = b"\n  ") -> bytes:
        shown = path if self._options.full_source_paths else os.path.basename(path)
        return b"%b%b:%d" % (lead, shown.encode(), line) if self._has_line else b""
