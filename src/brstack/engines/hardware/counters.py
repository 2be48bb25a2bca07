"""Opens a recording's perf events, and maps the ring buffers that the kernel writes samples to."""

import errno
import mmap
import os
import resource
import select
from collections.abc import Iterator, Sequence

from brstack.engines.hardware import kernel
from brstack.engines.hardware.kernel import KernelAttr
from brstack.engines.hardware.ring import drain
from brstack.model.errors import BrstackError

# Half a second of samples at the default rate. Less if the kernel will not lock as much.
RING_SIZE = 1 << 21


class Counters:
    """A recording's open events: one for each thread on each CPU. Each CPU's share one ring."""

    def __init__(
        self, events: Sequence[KernelAttr], tids: Sequence[int], ring_size: int = RING_SIZE
    ) -> None:
        """Threads that have exited are passed over."""
        self._counts_losses = bool(events[0].attr.read_format & kernel.READ_LOST)
        self._by_cpu: dict[int, list[int]] = {}
        self._rings: dict[int, mmap.mmap] = {}
        self._poll = select.poll()
        self._live: set[int] = set()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            for tid in tids:
                self._open(events, tid)
            self._map_rings(ring_size)
        except BaseException:
            self.close()
            raise

    @property
    def has_live_threads(self) -> bool:
        return bool(self._live)

    def set_enabled(self, enabled: bool) -> None:
        for descriptor in self._descriptors():
            kernel.set_enabled(descriptor, enabled)

    def wait(self, seconds: float) -> None:
        """Returns early when a ring is half full, or a thread and all its children have gone."""
        for descriptor, state in self._poll.poll(seconds * 1000):
            if state & ~select.POLLIN:
                self._poll.unregister(descriptor)
                self._live.remove(descriptor)

    def drain(self) -> Iterator[bytes]:
        """Each CPU's new records."""
        return filter(None, map(drain, self._rings.values()))

    def lost_records(self) -> int:
        """All that found a ring full, even at the very end. Before Linux 6.0 this is 0."""
        return sum(map(kernel.lost_records, self._descriptors())) if self._counts_losses else 0

    def close(self) -> None:
        self._unmap_rings()
        for descriptor in self._descriptors():
            os.close(descriptor)
        self._by_cpu.clear()

    def _descriptors(self) -> Iterator[int]:
        return (descriptor for opened in self._by_cpu.values() for descriptor in opened)

    def _open(self, events: Sequence[KernelAttr], tid: int) -> None:
        for event in events:
            for cpu in event.cpus:
                try:
                    descriptor = kernel.open_event(event, tid, cpu)
                except ProcessLookupError:
                    return
                except OSError as error:
                    raise BrstackError(_open_failure(error, tid, cpu)) from None
                self._by_cpu.setdefault(cpu, []).append(descriptor)
                self._poll.register(descriptor, select.POLLIN)
                self._live.add(descriptor)

    def _map_rings(self, size: int) -> None:
        while len(self._rings) < len(self._by_cpu):
            try:
                for cpu, (owner, *_) in self._by_cpu.items():
                    self._rings[cpu] = mmap.mmap(owner, mmap.PAGESIZE + size)
            except OSError as error:
                self._unmap_rings()
                size //= 2
                if size < mmap.PAGESIZE or error.errno not in (errno.EPERM, errno.ENOMEM):
                    raise BrstackError(
                        f"cannot map the sample buffers ({error.strerror}): raise "
                        "kernel.perf_event_mlock_kb or `ulimit -l`"
                    ) from None
        for owner, *others in self._by_cpu.values():
            for descriptor in others:
                kernel.share_ring(descriptor, owner)

    def _unmap_rings(self) -> None:
        while self._rings:
            self._rings.popitem()[1].close()


def _open_failure(error: OSError, tid: int, cpu: int) -> str:
    if error.errno == errno.EMFILE:
        return "too many threads to watch on every CPU: raise `ulimit -Hn`"
    if isinstance(error, PermissionError):
        return f"no permission to record {tid}: run as its owner, or with CAP_PERFMON"
    return f"cannot open the event on CPU {cpu}: {error.strerror}"
