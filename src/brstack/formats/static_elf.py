"""Writes a small static executable: one segment of code, and one of data."""

import hashlib
import struct
from collections.abc import Mapping

from brstack.symbols.elf import EM_PPC64, EM_RISCV, ET_EXEC

CODE_ADDRESS = 0x10001000
DATA_ADDRESS = 0x10010000

_BASE, _ALIGNMENT = 0x10000000, 0x10000
_NOTE_OFFSET = 0x200
# POWER's second ABI, which has no function descriptors; RISC-V's compressed and double ones.
_FLAGS = {EM_PPC64: 2, EM_RISCV: 5}
_SECTION_NAMES = b"\0.note.gnu.build-id\0.text\0.symtab\0.strtab\0"
_GLOBAL_FUNCTION = 0x12


def static_elf(
    machine: int,
    order: str,
    code: bytes,
    functions: Mapping[str, range],
    data: bytes,
    entry: int = CODE_ADDRESS,
) -> bytes:
    """`order` is spelled as in `struct`."""

    def pack(layout: str, *values: int) -> bytes:
        return struct.pack(order + layout, *values)

    def segment(kind: int, access: int, offset: int, size: int, alignment: int) -> bytes:
        return pack("2I6Q", kind, access, offset, *[_BASE + offset] * 2, size, size, alignment)

    def section(name: bytes, kind: int, flags: int, offset: int, size: int, *rest: int) -> bytes:
        address = _BASE + offset if flags else 0
        return pack("2I4Q2I2Q", strings.index(name), kind, flags, address, offset, size, *rest)

    note = pack("3I", 4, 20, 3) + b"GNU\0" + hashlib.sha256(code + data).digest()[:20]
    body = (bytes(_NOTE_OFFSET) + note).ljust(CODE_ADDRESS - _BASE, b"\0") + code
    segments = [
        segment(1, 5, 0, len(body), _ALIGNMENT),
        segment(1, 6, DATA_ADDRESS - _BASE, len(data), _ALIGNMENT),
        segment(4, 4, _NOTE_OFFSET, len(note), 4),
    ]
    body = body.ljust(DATA_ADDRESS - _BASE, b"\0") + data
    body += bytes(-len(body) % 8)

    strings, symbols = _SECTION_NAMES, bytes(24)
    for name, span in functions.items():
        symbols += pack("IBBHQQ", len(strings), _GLOBAL_FUNCTION, 0, 2, span.start, len(span))
        strings += name.encode() + b"\0"
    strings += bytes(-len(strings) % 8)
    sections = [
        bytes(64),
        section(b".note", 7, 2, _NOTE_OFFSET, len(note), 0, 0, 4, 0),
        section(b".text", 1, 6, CODE_ADDRESS - _BASE, len(code), 0, 0, 4, 0),
        section(b".symtab", 2, 0, len(body), len(symbols), 4, 1, 8, 24),
        section(b".strtab", 3, 0, len(body) + len(symbols), len(strings), 0, 0, 1, 0),
    ]
    body += symbols + strings

    header = (b"\x7fELF\2" + (b"\1" if order == "<" else b"\2") + b"\1").ljust(16, b"\0")
    header += pack("HHI3QI", ET_EXEC, machine, 1, entry, 64, len(body), _FLAGS.get(machine, 0))
    header += pack("6H", 64, 56, len(segments), 64, len(sections), 4) + b"".join(segments)
    return header + body[len(header) :] + b"".join(sections)
