"""The names of a Go program's functions, from the table that its runtime needs and strip keeps."""

import struct
from collections.abc import Sequence
from itertools import pairwise

from brstack.symbols.elf import Elf, Segment, string_at
from brstack.symbols.table import GLOBAL, SYMBOL_COLUMNS
from brstack.util.rows import ALL_BITS, Rows, shift_table

# The table's first word, by the first version of Go that wrote its layout.
_GO_1_2, _GO_1_16, _GO_1_18, _GO_1_20 = 0xFFFFFFFB, 0xFFFFFFFA, 0xFFFFFFF0, 0xFFFFFFF1
_SECTIONS = ".gopclntab", ".data.rel.ro.gopclntab"
# Go's own linker leaves no more than this after the last function.
_TEXT_PADDING = 64


class GoFunctions:
    """A name is the place of the function's record. Raises ValueError for a damaged table."""

    def __init__(self, elf: Elf, table: bytes) -> None:
        self._table, self._order = table, elf.order
        try:
            self._read(elf)
        except (struct.error, IndexError, KeyError, OverflowError):
            raise ValueError("it is damaged, or from an unknown version of Go") from None

    def rows(self, segments: Sequence[Segment], source: int) -> Rows:
        """The functions by file offset, with `source` in the upper half of each name."""
        words = [
            word
            for (start, end), record in zip(pairwise(self._starts), self._records, strict=False)
            if start < end
            for word in (start, end - start, source << 32 | record & 0xFFFFFFFF, GLOBAL)
        ]
        rows = Rows.of(words, SYMBOL_COLUMNS)
        shifts = shift_table((s.address, s.file_size, s.offset - s.address) for s in segments)
        rows = Rows.join(rows["start"].shifted(shifts), rows["size", "name", "rank"])
        return rows.where(rows["start"])

    def name(self, record: int) -> bytes:
        at = self._records_at + record + self._entry_size
        number = int.from_bytes(self._table[at : at + 4], "little" if self._order == "<" else "big")
        return string_at(self._table, self._names_at + number)

    def _read(self, elf: Elf) -> None:
        table, order = self._table, self._order
        version, word_size = struct.unpack_from(order + "I3xB", table)
        word = {4: "I", 8: "Q"}[word_size]
        header = struct.unpack_from(order + 8 * word, table, 8)
        # Since 1.18, addresses are 32-bit distances from the start of Go's code.
        text, self._names_at, self._records_at, entry = {
            _GO_1_2: (0, 0, 0, word),
            _GO_1_16: (0, header[2], header[6], word),
            _GO_1_18: (header[2], header[3], header[7], "I"),
            _GO_1_20: (header[2], header[3], header[7], "I"),
        }[version]
        self._entry_size = struct.calcsize(entry)
        index_at = self._records_at or 8 + word_size
        index = struct.unpack_from(f"{order}{2 * header[0] + 1}{entry}", table, index_at)
        if version in (_GO_1_18, _GO_1_20) and not text:
            text = _text_start(elf, index[-1])
        self._starts = [(text + offset) & ALL_BITS for offset in index[::2]]
        self._records = index[1::2]


def go_table(elf: Elf) -> bytes:
    """Empty unless this is a Go program."""
    if section := next(filter(None, map(elf.section, _SECTIONS)), None):
        return elf.contents(section)
    # The system's linker, which cgo brings in, merges the table of a PIE into other data.
    merged = elf.section(".go.buildinfo") and elf.section(".data.rel.ro")
    data = elf.contents(merged) if merged else b""
    for version in _GO_1_20, _GO_1_18, _GO_1_16, _GO_1_2:
        for instruction_size in 1, 2, 4:
            start = struct.pack(elf.order + "I2xBB", version, instruction_size, 4 << elf.is_64_bit)
            if (at := data.find(start)) >= 0:
                return data[at:]
    return b""


def _text_start(elf: Elf, size: int) -> int:
    """For a table that leaves this to the loader. It is certain only if Go's code fills `.text`."""
    text = elf.section(".text")
    if text is None or not 0 <= text.size - size < _TEXT_PADDING:
        raise ValueError("it does not say where Go's code starts")
    return text.address
