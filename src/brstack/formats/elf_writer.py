"""Wraps machine code in a small ELF file: a program to run, or a library for a debugger."""

import hashlib
import struct
from collections.abc import Mapping

from brstack.arch.processors import Processor
from brstack.symbols.elf import ET_DYN, ET_EXEC

CODE_ADDRESS = 0x10001000
DATA_ADDRESS = 0x10010000

_PAGE = 0x1000
_NOTE_OFFSET, _CODE_OFFSET = 0x200, _PAGE
_SECTION_NAMES = b"\0.note.gnu.build-id\0.text\0.symtab\0.strtab\0"
_GLOBAL_FUNCTION = 0x12


def elf_file(
    processor: Processor,
    code: bytes,
    functions: Mapping[str, range],
    data: bytes = b"",
    entry: int | None = CODE_ADDRESS,
    address: int = CODE_ADDRESS,
) -> bytes:
    """The code lies at `address`, and any data at DATA_ADDRESS. A library has no `entry`."""

    def pack(layout: str, *values: int) -> bytes:
        return struct.pack(processor.order + layout, *values)

    def segment(kind: int, access: int, offset: int, at: int, size: int, alignment: int) -> bytes:
        return pack("2I6Q", kind, access, offset, at, at, size, size, alignment)

    def section(name: bytes, kind: int, flags: int, offset: int, size: int, *rest: int) -> bytes:
        at = address if flags else 0
        return pack("2I4Q2I2Q", strings.index(name), kind, flags, at, offset, size, *rest)

    note = pack("3I", 4, 20, 3) + b"GNU\0" + hashlib.sha256(code + data).digest()[:20]
    body = (bytes(_NOTE_OFFSET) + note).ljust(_CODE_OFFSET, b"\0") + code
    segments = [segment(1, 5, _CODE_OFFSET, address, len(code), _PAGE)]  # PT_LOAD, r-x
    if data:
        body = body.ljust(_CODE_OFFSET + DATA_ADDRESS - address, b"\0")
        segments.append(segment(1, 6, len(body), DATA_ADDRESS, len(data), _PAGE))  # PT_LOAD, rw-
    segments.append(segment(4, 4, _NOTE_OFFSET, 0, len(note), 4))  # PT_NOTE
    body += data + bytes(-len(body + data) % 8)

    strings, symbols = _SECTION_NAMES, bytes(24)
    for name, span in functions.items():
        symbols += pack("IBBHQQ", len(strings), _GLOBAL_FUNCTION, 0, 2, span.start, len(span))
        strings += name.encode() + b"\0"
    strings += bytes(-len(strings) % 8)
    sections = [
        bytes(64),
        section(b".note", 7, 0, _NOTE_OFFSET, len(note), 0, 0, 4, 0),
        section(b".text", 1, 6, _CODE_OFFSET, len(code), 0, 0, 4, 0),
        section(b".symtab", 2, 0, len(body), len(symbols), 4, 1, 8, 24),
        section(b".strtab", 3, 0, len(body) + len(symbols), len(strings), 0, 0, 1, 0),
    ]
    body += symbols + strings

    header = (b"\x7fELF\2" + (b"\1" if processor.order == "<" else b"\2") + b"\1").ljust(16, b"\0")
    header += pack("HHI", ET_DYN if entry is None else ET_EXEC, processor.elf_machine, 1)
    header += pack("3QI", entry or 0, 64, len(body), processor.elf_flags)
    header += pack("6H", 64, 56, len(segments), 64, len(sections), 4) + b"".join(segments)
    return header + body[len(header) :] + b"".join(sections)
