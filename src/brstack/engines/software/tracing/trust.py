"""Decides how far a process's code can be relied on to stay as it is."""

from enum import Enum, auto

from brstack.engines.common import procfs
from brstack.engines.common.procfs import Area
from brstack.engines.software.backend import machine_code
from brstack.engines.software.cache.source import Witness
from brstack.engines.software.tracing.file_writers import FileWriters
from brstack.engines.software.tracing.images import VDSO, MappedFile
from brstack.engines.software.tracing.memory import Memory
from brstack.symbols.elf import load_bias


class Trust(Enum):
    # It can change without a system call that we would see.
    VOLATILE = auto()
    FIXED = auto()
    # It is fixed, and just as its file has it.
    AS_FILED = auto()


class CodeTrust:
    def __init__(self, memory: Memory, writers: FileWriters) -> None:
        self._memory, self._writers = memory, writers
        # It has made nothing executable after mapping it, so no file's page can have been patched.
        self.is_pristine = False
        # Some process can write to any of its memory.
        self.is_exposed = False
        # Those of files that were opened for writing while it had them mapped.
        self.written_inodes: set[int] = set()

    def inherit(self, parent: "CodeTrust") -> None:
        self.is_pristine, self.written_inodes = parent.is_pristine, set(parent.written_inodes)

    def of(self, tid: int, area: Area, file: MappedFile | None) -> Trust:
        self._writers.note_code(area)
        if self.is_exposed or area.permissions != "r-xp" or area.path.startswith("/memfd:"):
            return Trust.VOLATILE
        if area.inode in self.written_inodes or (file and self._writers.may_write(file.id, area)):
            return Trust.VOLATILE
        is_filed = file and (self.is_pristine or not self.is_patched(tid, area, file))
        return Trust.AS_FILED if is_filed else Trust.FIXED

    def is_patched(self, tid: int, area: Area, file: MappedFile) -> bool:
        if area.path != VDSO:
            return self._memory.has_own_pages(tid, area.start, area.end)
        size = area.end - area.start - machine_code.LARGEST_STUB  # we write to the rest
        return self._memory.read(area.start, size) != file.read(0, size)

    def witness_of(self, area: Area, file: MappedFile) -> Witness | None:
        """Another library can take this one's place unseen. Its build id tells them apart."""
        image, bias = file.image, bias_of(area, file)
        if bias is None or not image.build_id_address or len(image.build_id) < 4:
            return None
        address = bias + image.build_id_address
        if self._memory.read(address, 4) != image.build_id[:4]:
            return None
        return Witness(address, int.from_bytes(image.build_id[:4], "little"))


def is_replaceable(tid: int, area: Area) -> bool:
    return area.path != VDSO and area.inode != procfs.program_inode(tid)


def bias_of(area: Area, file: MappedFile) -> int | None:
    """What to add to the file's own addresses."""
    return load_bias(file.image.segments, area.start, area.end - area.start, area.offset)
