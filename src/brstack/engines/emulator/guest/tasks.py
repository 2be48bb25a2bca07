"""Shares the guest processor's blocks out among the command's threads.

The plug-in passes on the guest's perf records at the very block that wrote them. So a thread is
recorded over the same stretches as by hardware: from its exec to its exit, when switched in.
"""

import struct
from functools import cache

from brstack.engines.emulator.guest import exceptions, probe
from brstack.engines.emulator.guest.kernel_code import KernelCode
from brstack.engines.emulator.log import Message, Ring
from brstack.engines.emulator.threads import EmulatedThread, SharedRecorder
from brstack.formats.perf_data.abi import Misc, Record
from brstack.formats.perf_data.side_band import DECODED_TYPES, SideBandDecoder
from brstack.model.events import KERNEL_PID, Code, Comm, Exit, Fork, Mapping, SideBand
from brstack.symbols.elf import Elf
from brstack.symbols.files import VDSO, open_elf

_PROT_WRITE = 2


class GuestTasks:
    """Knows which of the command's threads the guest is running, and gives it the blocks.

    `copied` holds the paths at which the guest has the host's files.
    """

    def __init__(
        self,
        recorder: SharedRecorder,
        machine: str,
        copied: set[str],
        vdso: bytes,
        kernel: KernelCode | None,
    ) -> None:
        self._kernel = kernel
        self._recorder, self._copied, self._vdso = recorder, copied, vdso
        self._read_exceptions = exceptions.READERS[machine]
        self._decoder = SideBandDecoder(0, probe.ATTR, "<")
        self._ring: Ring | None = None
        self._threads: dict[int, EmulatedThread] = {}
        self._running: EmulatedThread | None = None
        # Where each process has code that is the same as a file of the host's.
        self._files: dict[int, list[range]] = {}
        self._build_id = cache(_build_id)

    @property
    def has_begun(self) -> bool:
        return bool(self._files)

    def drain(self) -> bool:
        """Returns whether there was much to read."""
        recorder = self._recorder
        ring = self._ring = self._ring or next(iter(recorder.log.new_rings()), None)
        if ring is None:
            return False
        head, tail = ring.head, ring.tail
        if self.has_begun:
            recorder.tick()
        while ring.tail < head and not recorder.is_over:
            if self._running.read(ring, head) if self._running else ring.read_blocks(head):
                kind, body = ring.take_message()
                (self._take_exceptions if kind == Message.QEMU_LOG else self._take_records)(body)
        ring.advance(head - ring.tail)
        if self._running:
            self._running.flush()
        return head - tail > 1 << 16

    def finish(self) -> None:
        self.drain()
        for thread in self._threads.values():
            if not self._recorder.is_over:
                thread.stop()
        self._recorder.finish()

    def _take_exceptions(self, text: bytes) -> None:
        blocks = self._recorder.blocks
        if self._running:
            for address, found, is_fault in self._read_exceptions(text):
                address = blocks.virtual(address)
                flags = blocks.exception_flags(found, address)
                self._running.follower.interrupt(address, flags, is_fault)

    def _take_records(self, records: bytes) -> None:
        while len(records) >= 16:
            kind, misc, size, _, tid = struct.unpack_from("<IHH2I", records)
            record, records = records[:size], records[max(size, 8) :]
            if kind == Record.SWITCH:
                if self._running:
                    self._running.follower.switch_out()
                    self._running.flush()
                self._running = None if misc & Misc.SWITCH_OUT else self._threads.get(tid)
            elif kind in DECODED_TYPES and (event := self._decoder.decode(record)):
                self._take_event(event._replace(time=self._recorder.now, origin=None))

    def _take_event(self, event: SideBand) -> None:
        if isinstance(event, Comm) and event.is_exec:
            if not self.has_begun:
                self._recorder.begin()
                if self._kernel:
                    self._recorder.output.write(self._kernel.mapping)
            self._files[event.pid] = []
            # A thread that calls exec takes over its process's id.
            if self._running is None or self._running.tid != event.tid:
                if self._running:
                    self._threads.pop(self._running.tid).stop()
                self._running = self._add(event)
        elif self._running is None:
            return
        elif isinstance(event, Fork):
            self._files.setdefault(event.pid, list(self._files[event.parent_pid]))
            self._add(event)
        elif isinstance(event, Mapping):
            event = self._identified(event)
        elif isinstance(event, Exit):
            self._threads.pop(self._running.tid).stop()
        self._running.write(event)
        if isinstance(event, Exit):
            self._running = None
        elif isinstance(event, Mapping) and event.contents and self._recorder.is_trace:
            self._running.write(Code(event.time, event.pid, event.start, self._vdso))

    def _add(self, event: Comm | Fork) -> EmulatedThread:
        self._threads[event.tid] = EmulatedThread(
            self._recorder, event.pid, event.tid, self._on_new_block
        )
        return self._threads[event.tid]

    def _identified(self, mapping: Mapping) -> Mapping:
        """The guest's inode numbers mean nothing here, but build ids do."""
        mapping = mapping._replace(major=0, minor=0, inode=0, generation=0)
        span, files = range(mapping.start, mapping.start + mapping.size), self._files[mapping.pid]
        files[:] = (old for old in files if old.stop <= span.start or span.stop <= old.start)
        if mapping.path == VDSO and self._vdso:
            files.append(span)
            return mapping._replace(build_id=Elf(self._vdso).build_id, contents=self._vdso)
        if mapping.path not in self._copied:
            return mapping
        if not mapping.protection & _PROT_WRITE:
            files.append(span)
        return mapping._replace(build_id=self._build_id(mapping.path))

    def _on_new_block(
        self, thread: EmulatedThread, cell: int, start: int, size: int, area: int
    ) -> None:
        recorder = self._recorder
        if (
            self._kernel
            and not recorder.is_trace
            and (function := self._kernel.new_function(start, area))
        ):
            recorder.output.write(function._replace(time=recorder.now))
        if recorder.is_trace and not any(start in span for span in self._files[thread.pid]):
            pid = KERNEL_PID if start >> 63 else thread.pid
            thread.write(Code(recorder.now, pid, start, recorder.blocks.code(cell, size)))


def _build_id(path: str) -> bytes:
    image = open_elf(path)
    return image.build_id if image else b""
