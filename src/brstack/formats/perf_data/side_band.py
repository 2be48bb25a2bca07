"""Decodes the kernel's records that are not samples."""

import os
import struct

from brstack.formats.perf_data import abi
from brstack.formats.perf_data.abi import Misc, Record, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.model.events import Comm, Exit, Fork, Lost, Mapping, Origin, SideBand

DECODED_TYPES = (
    Record.MMAP,
    Record.MMAP2,
    Record.COMM,
    Record.FORK,
    Record.EXIT,
    Record.LOST,
    Record.LOST_SAMPLES,
)
_READ, _READ_AND_RUN = 1, 5


def c_string(data: bytes) -> str:
    return os.fsdecode(data.partition(b"\0")[0])


class SideBandDecoder:
    """Decodes one event's records, whose last words say when and where they were written."""

    def __init__(self, index: int, attr: Attr, order: str) -> None:
        self._index = index
        self._order = order
        self._trailer_size = 8 * attr.sample_id_type.bit_count()
        self._task, self._time, self._cpu = (
            8 * attr.trailing_word_of(field) for field in (Sample.TID, Sample.TIME, Sample.CPU)
        )

    def decode(self, record: bytes) -> SideBand | None:
        """Raises struct.error if the record is too short."""
        order = self._order
        kind, misc = struct.unpack_from(order + "IH", record)
        time, origin = self.trailer(record)
        if kind in (Record.LOST, Record.LOST_SAMPLES):
            # perf ends a recording with undated totals of what LOST records have already told.
            if kind == Record.LOST_SAMPLES and self._time > 0 and not time:
                return None
            (number,) = struct.unpack_from(order + "Q", record, 16 if kind == Record.LOST else 8)
            pid, tid = (origin.pid, origin.tid) if origin else (-1, -1)
            return Lost(time, pid, tid, number, origin)
        pid, tid = struct.unpack_from(order + "ii", record, 8)
        if kind == Record.COMM:
            name = c_string(record[16:])
            return Comm(time, pid, tid, name, bool(misc & Misc.COMM_EXEC), origin)
        if kind in (Record.FORK, Record.EXIT):
            pid, parent_pid, tid, parent_tid, own = struct.unpack_from(order + "4iQ", record, 8)
            task = time if self._time > 0 else own, pid, tid, parent_pid, parent_tid
            if kind == Record.EXIT:
                return Exit(*task, origin)
            return Fork(*task, bool(misc & Misc.FORK_EXEC), origin)
        if misc & Misc.MODE_MASK in Misc.GUEST_MODES:
            return None
        start, size, offset = struct.unpack_from(order + "3Q", record, 16)
        where = time, pid, tid, start, size, offset
        if kind == Record.MMAP:
            protection = _READ if misc & Misc.MMAP_DATA else _READ_AND_RUN
            return Mapping(*where, c_string(record[40:]), protection, is_brief=True, origin=origin)
        major, minor, inode, generation, protection, flags = struct.unpack_from(
            order + "IIQQII", record, 40
        )
        what = c_string(record[72:]), protection, bool(flags & abi.MAP_SHARED)
        if misc & Misc.MMAP_BUILD_ID:
            build_id = record[44 : 44 + min(record[40], abi.BUILD_ID_LIMIT)]
            return Mapping(*where, *what, build_id=build_id, origin=origin)
        return Mapping(*where, *what, major, minor, inode, generation=generation, origin=origin)

    def trailer(self, record: bytes) -> tuple[int, Origin | None]:
        if not self._trailer_size:
            return 0, None
        order, pid, tid, time, cpu = self._order, -1, -1, 0, -1
        if self._task > 0:
            pid, tid = struct.unpack_from(order + "ii", record, -self._task)
        if self._time > 0:
            (time,) = struct.unpack_from(order + "Q", record, -self._time)
        if self._cpu > 0:
            (cpu,) = struct.unpack_from(order + "i", record, -self._cpu)
        return time, Origin(self._index, pid, tid, cpu)
