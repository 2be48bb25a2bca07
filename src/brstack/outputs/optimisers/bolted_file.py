"""Finishes a binary that BOLT wrote: gives it a build id of its own, and strips it safely."""

import hashlib
import os
import struct
import zlib

from brstack.symbols.elf import SHF_ALLOC, SHT_NOBITS, Elf, Section

_PT_GNU_STACK = 0x6474E551
_SHT_PROGBITS, _SHT_STRTAB = 1, 3
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_NO_SECTION = Section("", *[0] * 9)
# They say who made the binary. The first is how brstack knows that BOLT did.
_KEPT = (".note.bolt_info", ".comment")


def with_own_build_id(data: bytes) -> bytes:
    """BOLT gives all that it makes of one original the same id, and recordings would mix them up.

    The first half of the id stays the original's, for `is_made_from`.
    """
    elf = Elf(data)
    old, address = elf.build_id, elf.build_id_address
    if address is None:
        return data
    offset = next(
        address - segment.address + segment.offset
        for segment in elf.segments
        if 0 <= address - segment.address < segment.file_size
    )
    kept = _half(old)
    # The notes hold the names of temporary files, which are no part of the program.
    own = hashlib.shake_128(memoryview(data)[: _loaded_size(elf)]).digest(len(old) - kept)
    return data[: offset + kept] + own + data[offset + len(old) :]


def is_made_from(build_id: bytes, original: bytes) -> bool:
    """Whether a build id is that of BOLT's output for the original's."""
    return build_id != original and build_id.startswith(original[: _half(original)])


def _half(build_id: bytes) -> int:
    """Of as much as a recording keeps."""
    return min(len(build_id), 20) // 2


def has_code_of(optimised: Elf, original: Elf) -> bool:
    """For binaries with no build id. BOLT keeps the old table of all the functions' extents."""
    old, own = optimised.section(".bolt.org.eh_frame"), original.section(".eh_frame")
    return bool(old and own and optimised.contents(old) == original.contents(own))


def has_executable_stack(elf: Elf) -> bool:
    """As loaders see it: with no header that says otherwise, it is."""
    return not any(kind == _PT_GNU_STACK and not flags & 1 for kind, flags, *_ in _segments(elf))


def stripped(data: bytes, debug_file: str) -> bytes:
    """Without symbols and debug info, and with a link to the `debug_file` that holds `data`.

    BOLT puts the program headers where no section lies, and `strip` loses them as it lays the file
    out anew. Here, all that is loaded stays where it is.
    """
    elf = Elf(data)
    loaded = [section if section.flags & SHF_ALLOC else _NO_SECTION for section in elf.sections]
    while not loaded[-1].flags:
        loaded.pop()
    # Dynamic symbols name their sections by number, so these keep theirs.
    sections = [each._replace(link=each.link * (each.link < len(loaded))) for each in loaded]
    name = os.fsencode(os.path.basename(debug_file))
    link = name + bytes(4 - len(name) % 4) + struct.pack("<I", zlib.crc32(data))
    added = [(each, elf.contents(each)) for each in elf.sections if each.name in _KEPT]
    added.append((_NO_SECTION._replace(name=".gnu_debuglink", kind=_SHT_PROGBITS), link))
    names = [each.name for each in sections] + [each.name for each, _ in added] + [".shstrtab"]
    table = b"".join(os.fsencode(each) + b"\0" for each in names)
    added.append((_NO_SECTION._replace(name=".shstrtab", kind=_SHT_STRTAB), table))

    result = bytearray(memoryview(data)[: _loaded_size(elf)])
    for section, contents in added:
        result += bytes(-len(result) % 8)
        sections.append(section._replace(offset=len(result), size=len(contents)))
        result += contents
    result += bytes(-len(result) % 8)
    struct.pack_into("<Q", result, 0x28, len(result))
    struct.pack_into("<HH", result, 0x3C, len(sections), len(sections) - 1)
    at = 0
    for section in sections:
        result += _SECTION.pack(at, *section[1:])
        at += len(os.fsencode(section.name)) + 1
    return bytes(result)


def _segments(elf: Elf) -> list[tuple[int, ...]]:
    """Every program header. BOLT takes only 64-bit, little-endian files."""
    start, count = struct.unpack("<32xQ16xH", elf.read(0, 58))
    return list(_SEGMENT.iter_unpack(elf.read(start, count * _SEGMENT.size)))


def _loaded_size(elf: Elf) -> int:
    ends = [offset + size for _, _, offset, _, _, size, *_ in _segments(elf)]
    filled = (each for each in elf.sections if each.flags & SHF_ALLOC and each.kind != SHT_NOBITS)
    return max(ends + [each.offset + each.size for each in filled])
