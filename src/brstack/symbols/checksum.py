"""Tells builds apart where the linker gave them no build id."""

from brstack.symbols.elf import Elf

_HEADER_SIZE = 64
_BLOCK = 1 << 12
_MOST_BLOCKS = 128
_MOST_SEGMENTS = 8


def checksum(elf: Elf) -> bytes:
    """A hash of what is loaded, so `strip` leaves it as it is.

    A recorder makes it while the program waits. So of a segment over 512 KB it takes only the size
    and evenly spread blocks; any change that moves code or data shows in those.
    """
    from hashlib import blake2b

    digest = blake2b(digest_size=20)
    for segment in elf.segments[:_MOST_SEGMENTS]:
        digest.update(repr(tuple(segment)).encode())
        # The file's header says where the section table is, which `strip` moves.
        start, end = max(segment.offset, _HEADER_SIZE), segment.offset + segment.file_size
        for at in range(start, end, max(_BLOCK, segment.file_size // _MOST_BLOCKS)):
            digest.update(elf.read(at, min(_BLOCK, end - at)))
    return digest.digest()
