# cython: boundscheck=False
"""Writes templates into the code window, and remembers which one lies at each offset."""

from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.util.arrays import append
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.engines.software.x86_64 import service, templates
from brstack.engines.software.x86_64.assembler import Template
from brstack.engines.software.x86_64.state import Pc, State

if TYPE_CHECKING:  # the compiler has it from writer.pxd
    from cython.cimports.brstack.engines.software.x86_64.writer import (
        CodePiece,
        PackedHole,
        PieceStep,
    )

_STANDARD = templates.standard()
_SERVICE = cython.declare(uint32_t, _STANDARD["routines"].labels["service"])
_CACHE_LINE = cython.declare(uint32_t, 64)
_MOST_STEPS_TO_WALK = cython.declare(uint32_t, 64)
_STUB_SIZE = cython.declare(uint32_t, service.STUB_SIZE)
_STUB_DATA = cython.declare(uint32_t, service.STUB_DATA)


class Stamp:
    """A template, in the form that is quick to write."""

    def __init__(self, template: Template, number: int) -> None:
        self.code = template.code
        self.holes = b"".join(
            field.to_bytes(4, "little") for hole in template.holes for field in hole
        )
        self.hole_count = len(template.holes)
        self.size = len(template.code)
        self.number = number


def standard_stamp(name: str) -> Stamp:
    return Stamp(_STANDARD[name], list(_STANDARD).index(name))


_STUB = cython.declare(Stamp, standard_stamp("stub"))


class CodeWriter:
    """Writes machine code into the cache.

    Blocks grow up to `top`, and stubs down to `bottom`. The caller keeps the two apart.
    """

    def __init__(self) -> None:
        self.window = cython.NULL
        self.top = self.bottom = self.last_whole = 0
        self.templates = list(_STANDARD.values())
        self.stub_areas: list[range] = []
        self.pieces, self.steps = bytearray(), bytearray()
        first = cython.declare(CodePiece)
        first.place = first.offset = first.stamp = first.steps_before = 0
        self.last = first

    def use(self, window: cython.size_t, start: int, end: int) -> None:
        """Moves on to offsets above all the earlier ones, in a copy of those at `window`."""
        self.window = cython.cast(cython.p_uchar, window)
        if self.stub_areas:
            self.stub_areas[len(self.stub_areas) - 1] = range(self.bottom, self._last_end())
        self.stub_areas.append(range(end, end))
        self.top, self.bottom = start, end

    def _last_end(self) -> int:
        return self.stub_areas[len(self.stub_areas) - 1].stop

    def register(self, template: Template) -> Stamp:
        self.templates.append(template)
        return Stamp(template, len(self.templates) - 1)

    def write_at(self, offset: int, template: Template, a: int = 0, b: int = 0) -> None:
        """For the code that lies below the blocks."""
        self.fill(Stamp(template, 0), offset, a % 2**64, b % 2**64, 0, 0)

    def locate(self, offset: uint32_t) -> tuple[State, int]:
        """The state at an offset in a block or a stub, and the program's place there."""
        place: uint64_t = 0
        for area in (*self.stub_areas, range(self.bottom, self._last_end())):
            if offset in area:
                within: uint32_t = (offset - area.start) % _STUB_SIZE
                memcpy(cython.address(place), self.window + (offset - within + _STUB_DATA), 8)
                return _STANDARD["stub"].state_at(within), place
        pieces = cython.cast(cython.pointer[CodePiece], cython.cast(cython.p_char, self.pieces))
        steps = cython.cast(cython.pointer[PieceStep], cython.cast(cython.p_char, self.steps))
        count: uint32_t = len(self.pieces) // cython.sizeof(CodePiece)
        low: uint32_t = 0
        high: uint32_t = count
        while high - low > 1:
            middle: uint32_t = (low + high) // 2
            if pieces[middle].offset <= offset:
                low = middle
            else:
                high = middle
        piece: CodePiece = pieces[low]
        end: uint32_t = pieces[high].steps_before if high < count else self.last.steps_before
        index: uint32_t
        for index in range(piece.steps_before, end):
            if piece.offset + steps[index].offset > offset:
                break
            piece.place += steps[index].place
            piece.offset += steps[index].offset
            piece.stamp = steps[index].stamp
        state = self.templates[piece.stamp].state_at(offset - piece.offset)
        return state, piece.place + (offset - piece.offset if state.pc is Pc.COPIED else 0)

    def fill(
        self, stamp: Stamp, offset: uint32_t, a: uint64_t, b: uint64_t, c: uint64_t, d: uint64_t
    ) -> None:
        memcpy(self.window + offset, cython.cast(cython.p_char, stamp.code), stamp.size)
        holes = cython.cast(cython.pointer[PackedHole], cython.cast(cython.p_char, stamp.holes))
        index: uint32_t
        for index in range(stamp.hole_count):
            hole: PackedHole = holes[index]
            value: uint64_t = a if hole.argument == 0 else b if hole.argument == 1 else c
            if hole.argument == 3:
                value = d
            if hole.relative_to:
                value -= offset + hole.relative_to
            if hole.size == 4:
                memcpy(self.window + (offset + hole.position), cython.address(value), 4)
            else:
                memcpy(self.window + (offset + hole.position), cython.address(value), 8)

    def mark(self, stamp: Stamp, place: uint64_t) -> None:
        step = cython.declare(PieceStep)
        step.place = place - self.last.place
        step.offset = self.top - self.last.offset
        step.stamp = stamp.number
        fits: cython.bint = (
            self.last.place + step.place == place
            and self.last.offset + step.offset == self.top
            and step.stamp == stamp.number
            and self.last.steps_before - self.last_whole < _MOST_STEPS_TO_WALK
        )
        self.last.place, self.last.offset, self.last.stamp = place, self.top, stamp.number
        if fits:
            append(self.steps, cython.address(step), cython.sizeof(PieceStep))
            self.last.steps_before += 1
        else:
            self.last_whole = self.last.steps_before
            append(self.pieces, cython.address(self.last), cython.sizeof(CodePiece))

    def emit(
        self,
        stamp: Stamp,
        place: uint64_t,
        a: uint64_t = 0,
        b: uint64_t = 0,
        c: uint64_t = 0,
        d: uint64_t = 0,
    ) -> uint32_t:
        """Returns the offset of the template's end."""
        self.mark(stamp, place)
        self.fill(stamp, self.top, a, b, c, d)
        self.top += stamp.size
        return self.top

    def emit_patchable(self, stamp: Stamp, place: uint64_t) -> uint32_t:
        """Emits one instruction that can be changed while threads run it."""
        self.mark(stamp, place)
        self.align(stamp.size)
        self.append(cython.cast(cython.p_uchar, stamp.code), stamp.size)
        return self.top

    def align(self, size: uint32_t) -> None:
        """A store is atomic only within a cache line. Pads with prefixes, which cost nothing."""
        while self.top % _CACHE_LINE + size > _CACHE_LINE:
            self.window[self.top] = 0x2E
            self.top += 1

    def append(self, code: cython.p_const_uchar, size: uint32_t) -> None:
        memcpy(self.window + self.top, code, size)
        self.top += size

    def copy(
        self, stamp: Stamp, place: uint64_t, code: cython.p_const_uchar, size: uint32_t
    ) -> None:
        """Appends the program's own instruction, to the last piece if that leads up to it."""
        if (
            self.last.stamp != stamp.number
            or self.last.place + (self.top - self.last.offset) != place
        ):
            self.mark(stamp, place)
        self.append(code, size)

    def emit_stub(self, place: uint64_t, resume: uint32_t, reason: uint64_t) -> uint32_t:
        self.bottom -= _STUB_SIZE
        self.fill(
            _STUB, self.bottom, self.bottom + _STUB_DATA, _SERVICE, place, reason << 32 | resume
        )
        return self.bottom

    def point(self, end: uint32_t, target: uint32_t) -> None:
        """Aims the jump that ends at `end`, with a single store."""
        cython.cast(cython.p_uint, self.window + (end - 4))[0] = target - end

    def overwrite_with_jump(self, offset: uint32_t, target: uint32_t) -> None:
        """Replaces five aligned bytes, with a single store."""
        before: uint32_t = max(offset % _CACHE_LINE + 8, _CACHE_LINE) - _CACHE_LINE
        word = cython.cast(cython.p_ulong, self.window + (offset - before))
        jump: uint64_t = cython.cast(uint32_t, target - offset - 5)
        mask: uint64_t = 0xFF_FFFF_FFFF
        word[0] = word[0] & ~(mask << 8 * before) | (jump << 8 | 0xE9) << 8 * before
