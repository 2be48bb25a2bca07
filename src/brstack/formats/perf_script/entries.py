# cython: boundscheck=False, infer_types=True
"""Reads the branch entries of one line of text, however perf of any age spelled them."""

import cython
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcmp

from brstack.model.branch import ARM64_NAMES, SPECULATION_SHIFT, BranchType, Speculation

_TYPES = {name.encode(): member.flags for name, member in BranchType.__members__.items()}
_TYPES |= {name.encode(): member.flags for member, name in ARM64_NAMES.items()}
_SPECULATIONS = {each.name.encode(): each << SPECULATION_SHIFT for each in Speculation}
_KIND_SLOTS = cython.declare(uint64_t, 256)


@cython.final
@cython.cclass
class EntryParser:
    """Parses the `brstack` field's text into entries.

    Every scan here stops at the NUL that ends a bytes object, if not before.
    """

    _at: cython.p_char
    _value: uint64_t
    # How many fields the latest entry had. All of a line's have as many, unless it was cut.
    _fields: int64_t
    _digits: bytes
    _words: bytearray
    _kind_texts: list[bytes]
    _kind_flags: bytearray

    def __init__(self) -> None:
        digits = {ord(digit): int(digit, 16) for digit in "0123456789abcdefABCDEF"}
        self._digits = bytes([digits.get(code, 16) for code in range(256)])
        self._words = bytearray()
        self._kind_texts = [b"" for _ in range(_KIND_SLOTS)]
        self._kind_flags = bytearray(8 * _KIND_SLOTS)

    def entries(self, line: bytes, start: int64_t) -> bytes | None:
        """The entries from `start` to the end, oldest first, or None if that is not all entries."""
        # No entry is shorter than 8 characters with its space, and each becomes 24 bytes.
        if len(self._words) < 3 * len(line) + 24:
            self._words = bytearray(3 * len(line) + 24)
        end = cython.cast(cython.pointer[uint64_t], bytearray_start(self._words))
        end += len(self._words) // 8
        entry = end
        fields: int64_t = -1
        self._at = bytes_start(line) + min(max(start, 0), len(line))
        while self._at[0]:
            if not self._address():
                return None
            source: uint64_t = self._value
            if not (self._skip(ord("/")) and self._address()):
                return None
            entry += -3
            entry[0], entry[1] = source, self._value
            if not self._flags() or (fields >= 0 and fields != self._fields):
                return None
            entry[2], fields = self._value, self._fields
            if self._at[0] and not self._skip(ord(" ")):
                return None
            while self._skip(ord(" ")):
                pass
        if self._at != bytes_start(line) + len(line):
            return None
        return new_bytes(cython.cast(cython.p_char, entry), (end - entry) * 8)

    def flags(self, tail: bytes) -> int:
        """The flag word for the text that follows an entry's target."""
        self._at = bytes_start(tail)
        return self._value if self._flags() else 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _skip(self, character: int64_t) -> cython.bint:
        found: cython.bint = self._at[0] == character
        self._at += found
        return found

    @cython.cfunc
    @cython.exceptval(check=False)
    def _address(self) -> cython.bint:
        """Reads `0xADDRESS`, and passes over a `(path)` after it."""
        at, digits = self._at, bytes_start(self._digits)
        if at[0] != ord("0") or at[1] != ord("x"):
            return False
        value: uint64_t = 0
        size: int64_t = 2
        while digits[at[size] & 255] < 16:
            value, size = value << 4 | digits[at[size] & 255], size + 1
        self._value, self._at = value, at + size
        if self._at[0] == ord("(") or (self._at[0] == ord(" ") and self._at[1] == ord("(")):
            while not _closes_path(self._at):
                if not self._at[0]:
                    return False
                self._at += 1
            self._at += 1
        return 2 < size <= 18

    @cython.cfunc
    def _flags(self) -> cython.bint:
        self._value = self._fields = 0
        if not self._skip(ord("/")):
            return True
        flags: uint64_t = 0
        if not self._skip(ord("-")):
            flags = 2 if self._skip(ord("P")) else self._skip(ord("M"))
            if not flags:
                return False
            flags |= cython.cast(uint64_t, self._skip(ord("N"))) << 33
        for_transaction, for_abort = self._marked(ord("X")), self._marked(ord("A"))
        if for_transaction < 0 or for_abort < 0:
            return False
        flags |= for_transaction << 2 | for_abort << 3
        self._fields = 3
        if self._skip(ord("/")):
            cycles: int64_t = 0
            if not ord("0") <= self._at[0] <= ord("9"):
                return False
            while ord("0") <= self._at[0] <= ord("9"):
                cycles = min(10 * cycles + self._at[0] - ord("0"), 0xFFFF)
                self._at += 1
            self._fields = 4
            flags |= cycles << 4
            if self._at[0] == ord("/"):
                flags |= self._kind()
        self._value = flags
        return True

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _marked(self, letter: int64_t) -> int64_t:
        """1 for `/LETTER`, 0 for `/-`, and otherwise -1."""
        if not self._skip(ord("/")):
            return -1
        return 0 if self._skip(ord("-")) else 1 if self._skip(letter) else -1

    @cython.cfunc
    def _kind(self) -> uint64_t:
        """Reads `/TYPE` or `/TYPE/SPECULATION`. Names that are not known count for nothing."""
        start = self._at
        size: int64_t = 0
        slot: uint64_t = 0
        while start[size] and start[size] != ord(" "):
            self._fields += start[size] == ord("/")
            slot, size = slot * 33 + start[size], size + 1
        self._at, slot = start + size, slot % _KIND_SLOTS
        flags = cython.cast(cython.pointer[uint64_t], bytearray_start(self._kind_flags)) + slot
        text: bytes = self._kind_texts[slot]
        if len(text) != size or memcmp(bytes_start(text), start, size):
            text = self._kind_texts[slot] = new_bytes(start, size)
            name, _, speculation = text[1:].partition(b"/")
            flags[0] = _TYPES.get(name, 0) | _SPECULATIONS.get(speculation, 0)
        return flags[0]


@cython.cfunc
@cython.exceptval(check=False)
def _closes_path(at: cython.p_char) -> cython.bint:
    """Paths hold slashes and brackets too, so the end is known by what follows it."""
    if at[0] != ord(")"):
        return False
    if at[1] == ord(" "):
        return at[2] in (0, ord(" ")) or (at[2] == ord("0") and at[3] == ord("x"))
    if at[1] != ord("/"):
        return at[1] == 0
    if at[2] in (ord("P"), ord("M"), ord("-")):
        return at[3] == ord("/") or (at[3] == ord("N") and at[4] == ord("/"))
    return at[2] == ord("0") and at[3] == ord("x")
