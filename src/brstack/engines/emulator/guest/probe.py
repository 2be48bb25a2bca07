"""Learns about a freshly booted guest: its kernel's symbols and vDSO, and where perf writes."""

import hashlib
import os
import re
import struct
from collections.abc import Iterator

from brstack.engines.emulator.guest.files import MOUNTS
from brstack.engines.emulator.guest.init import AT_CURRENT_FOLDER, MAILBOX, PAGE
from brstack.engines.emulator.guest.remote import Call, RemoteCalls, touched_pages
from brstack.formats.perf_data.abi import DUMMY_EVENT, AttrFlag, Sample
from brstack.formats.perf_data.attr import WRITTEN_SIZE, Attr
from brstack.model.errors import UnsupportedError
from brstack.model.events import KERNEL_PID, Mapping
from brstack.symbols import build_id_cache
from brstack.symbols.elf import Elf, find_build_id
from brstack.symbols.kernel import KERNEL

_CONTEXT_SWITCH = 1 << 26
_SOFTWARE, _DUMMY = DUMMY_EVENT
_A = AttrFlag
_SIDE_BAND = _A.TASK | _A.COMM | _A.COMM_EXEC | _A.MMAP | _A.MMAP2 | _CONTEXT_SWITCH
# An event that counts nothing, and reports what init and its descendants do.
ATTR = Attr(
    _SOFTWARE,
    WRITTEN_SIZE,
    _DUMMY,
    rate=0,
    sample_type=Sample.TID | Sample.TIME,
    read_format=0,
    flags=_SIDE_BAND | _A.INHERIT | _A.SAMPLE_ID_ALL,
    branch_sample_type=0,
)

BUFFER_SIZE = 1 << 19
_MAILBOX_FILE = 3
_DESCRIPTOR_LINKS = {b"fd": b"", b"stdin": b"/0", b"stdout": b"/1", b"stderr": b"/2"}
_AT_PAGESZ, _AT_SYSINFO_EHDR = 6, 33
_PR_SET_NAME, _PR_PERF_DISABLE, _PR_PERF_ENABLE = 15, 31, 32
_CLOSE_ON_EXEC = 8
_LEAST_RING = 1 << 14
_NAME_RECORD_SIZE = 40
_DATA_HEAD = 1024
_CODE_SYMBOL = re.compile(rb"(?m)^[0-9a-f]+ [TtWw] \S+\n")


class GuestProbe:
    """Asks a guest's kernel for what must be known before the command starts.

    `buffer` is BUFFER_SIZE bytes of the mailbox.
    """

    def __init__(self, remote: RemoteCalls, buffer: int) -> None:
        self._remote, self._buffer = remote, buffer
        mounts: list[Call] = [
            ("mount", kind.encode(), folder.encode(), kind.encode())
            for folder, kind in MOUNTS.items()
        ]
        links: list[Call] = [
            ("symlinkat", b"/proc/self/fd" + target, AT_CURRENT_FOLDER, b"/dev/" + name)
            for name, target in _DESCRIPTOR_LINKS.items()
        ]
        remote.run([*mounts, *links, ("mkdirat", AT_CURRENT_FOLDER, b"/dev/shm", 0o777)])
        vector = b"".join(self._read_file(b"/proc/self/auxv"))
        self._auxiliary = dict(struct.iter_unpack("<2Q", vector))
        if not self._auxiliary:
            raise UnsupportedError("the guest has no /proc; build its kernel with CONFIG_PROC_FS")

    def kernel(self) -> Mapping | None:
        """The kernel's mapping, with its symbols, unless it was built without them."""
        notes = find_build_id(b"".join(self._read_file(b"/sys/kernel/notes")), "<")
        chunks = self._read_file(b"/proc/kallsyms", 16)
        start = next(chunks, b"")
        symbols = _code_symbols(start)
        # Reading them all takes the guest seconds.
        known = build_id_cache.cached_kallsyms(notes[0]) if notes else b""
        is_known = bool(symbols) and known.startswith(symbols)
        symbols = known if is_known else _code_symbols(start + b"".join(chunks))
        limits = re.findall(rb"(?m)^(\w+) . (_text|_stext|_etext)$", symbols)
        addresses = {name.decode(): int(address, 16) for address, name in limits}
        reference = "_text" if "_text" in addresses else "_stext"
        if reference not in addresses:
            return None
        build_id = notes[0] if notes else hashlib.sha256(symbols).digest()[:20]
        if not is_known:
            build_id_cache.cache_kallsyms(build_id, symbols)
        low = addresses[reference]
        high = addresses.get("_etext") or int(symbols.splitlines()[-1].split()[0], 16)
        where = KERNEL_PID, 0, low, high - low, low, KERNEL + reference
        return Mapping(0, *where, build_id=build_id, contents=symbols)

    def vdso(self) -> bytes:
        address = self._auxiliary.get(_AT_SYSINFO_EHDR)
        if not address:
            return b""
        # The section headers come last.
        sections, count = struct.unpack_from("<Q12xH", self._copy(address, 64), 40)
        image = self._copy(address, min(sections + 64 * count, BUFFER_SIZE - 8))
        return image if Elf(image).build_id else b""

    def open_ring(self) -> list[int]:
        """Opens the perf event, and gives the plug-in's words about its ring."""
        remote, page_size = self._remote, self._auxiliary[_AT_PAGESZ]
        (event,) = remote.run([("perf_event_open", ATTR.pack(), 0, 0, -1, _CLOSE_ON_EXEC)])
        if event < 0:
            raise UnsupportedError(
                f"the guest cannot report its tasks (perf_event_open: {os.strerror(-event)}); "
                "build its kernel with CONFIG_PERF_EVENTS"
            )
        size = max(page_size, _LEAST_RING)
        # A ring that is mapped read-only is overwritten, so nobody need say how far it was read.
        ring = remote.call("mmap", 0, page_size + size, 1, 1, event)
        # Dated records make each page unlike any other, and so it can be found by its contents.
        filling: list[Call] = [("prctl", _PR_SET_NAME, b"init")]
        remote.run([*filling * (_LEAST_RING // _NAME_RECORD_SIZE), ("prctl", _PR_PERF_DISABLE)])
        pages = [self._copy(ring + at, PAGE) for at in range(0, page_size + size, page_size)]
        control, *data = self._find(pages)
        remote.call("prctl", _PR_PERF_ENABLE)
        return [control + _DATA_HEAD, page_size, size, *data]

    def _find(self, pages: list[bytes]) -> list[int]:
        memory, beginnings = self._remote.memory.memory, {page[:32] for page in pages}
        found = {
            bytes(memory[at : at + PAGE]): at
            for at in touched_pages(self._remote.memory)
            if memory[at : at + 32].tobytes() in beginnings
        }
        if not set(pages) <= set(found):
            raise UnsupportedError("the guest's perf ring is not in the guest's memory")
        return [found[page] for page in pages]

    def _copy(self, address: int, size: int) -> bytes:
        """Reads init's memory. The copy starts off a page boundary, and so misleads no search."""
        place = self._buffer + (8 if self._buffer % PAGE == 0 else 0)
        copied = self._remote.call("pwrite64", _MAILBOX_FILE, address, size, place - MAILBOX)
        return self._remote.read(place, copied)

    def _read_file(self, path: bytes, pages: int = 2) -> Iterator[bytes]:
        """Gives nothing if there is no such file. The kernel's files give a page at a time."""
        remote = self._remote
        (file,) = remote.run([("openat", AT_CURRENT_FOLDER, path, os.O_RDONLY | 0o2000000)])
        while file >= 0:
            places = range(self._buffer, self._buffer + pages * PAGE, PAGE)
            sizes = remote.run([("read", file, place, PAGE) for place in places])
            yield b"".join(map(remote.read, places, sizes))
            if sizes[-1] <= 0:
                return
            pages = BUFFER_SIZE // PAGE


def _code_symbols(kallsyms: bytes) -> bytes:
    return b"".join(_CODE_SYMBOL.findall(kallsyms))
