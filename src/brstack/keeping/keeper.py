"""Watches a recording's events, to keep the binaries and names of the code that has samples."""

import os
import time
from itertools import count
from typing import TYPE_CHECKING

from brstack.engines.common.request import Notify, Request
from brstack.formats import saved_names
from brstack.keeping.builds import Build, Builds
from brstack.model.events import Comm, Event, Exit, Fork, Mapping
from brstack.model.runs import RunBatch
from brstack.stream.pages import PAGE_SHIFT, PageFinder
from brstack.symbols.files import VDSO
from brstack.symbols.kernel import KERNEL

if TYPE_CHECKING:
    from brstack.keeping.runtime import Runtime

_PROT_EXEC = 4
_SWEEP_SECONDS = 1


class _Process:
    def __init__(self, parent: "_Process | None" = None) -> None:
        # By their first and last pages, the mapped binaries that have had no sample yet.
        self.builds: dict[tuple[int, int], Build] = dict(parent.builds) if parent else {}
        # Code that was generated before a fork has its names in the parent's files.
        self.runtimes: dict[int, Runtime] = dict(parent.runtimes) if parent else {}
        for runtime in self.runtimes.values():
            runtime.users += 1


class Keeper:
    """What `record` and `trace` keep beside the branches, whichever engine they use.

    Without `identifies`, binaries get no checksums, and without a `cache` folder they are not
    copied. A trace needs all that is mapped; samples need only what they fall in.
    """

    def __init__(self, request: Request, identifies: bool, cache: str, notify: Notify) -> None:
        self._identifies, self._caches = identifies, identifies and bool(cache)
        self._is_trace, self._is_guest = request.complete, bool(request.kernel)
        self._may_look_here = not request.is_attached
        self._builds = Builds(cache if identifies else "", request, notify)
        self._processes: dict[int, _Process] = {}
        self._threads: dict[int, set[int]] = {}
        self._names: dict[int, bytes] = {}
        self._finder = PageFinder()
        # The processes whose samples are searched, each with a key that changes with its mappings.
        self._watched: dict[int, int] = {}
        self._keys = count(1)
        self._swept, self._gone = time.monotonic(), set[int]()

    def follow(self, event: Event) -> Event:
        """Gives the event to store: a mapping may gain a checksum."""
        if isinstance(event, RunBatch):
            for pid, page in self._finder.new_pages(event, self._watched) if self._watched else ():
                self._sampled(pid, page)
        elif isinstance(event, Mapping) and event.pid > 0 and event.protection & _PROT_EXEC:
            return self._map(event)
        elif isinstance(event, Mapping) and event.path.startswith(KERNEL) and not self._is_guest:
            self._builds.keep_kallsyms(event.build_id)
        elif isinstance(event, Fork) and event.pid != event.parent_pid and not event.is_synthetic:
            self._forget(event.pid)
            if parent := self._processes.get(event.parent_pid):
                self._processes[event.pid] = _Process(parent)
                self._watch(event.pid)
        elif isinstance(event, Fork | Comm):
            self._threads.setdefault(event.pid, {event.pid}).add(event.tid)
        elif isinstance(event, Exit):
            self._exit(event)
        return event

    def sweep(self) -> None:
        """Bursts miss exits. A process is forgotten one sweep late, as its samples may be too."""
        if self._is_guest or time.monotonic() - self._swept < _SWEEP_SECONDS:
            return
        self._swept = time.monotonic()
        gone = {pid for pid in self._processes if not os.path.exists(f"/proc/{pid}")}
        for pid in gone & self._gone:
            self._forget(pid)
        self._gone = gone

    def saved_names(self) -> bytes:
        """What is to end a file: the names of the generated code that it has samples in."""
        return saved_names.pack(self.generated_names())

    def generated_names(self) -> dict[int, bytes]:
        """Each process's, as a jitdump. Those of a process that has ended are given only once."""
        names, self._names = self._names, {}
        runtimes = {each for p in self._processes.values() for each in p.runtimes.values()}
        for runtime in runtimes:
            if runtime.pid in self._processes:
                runtime.look()
            if dump := runtime.names():
                names[runtime.pid] = dump
        return names

    def finish(self) -> None:
        """Waits for the copies."""
        self._builds.finish()

    def _map(self, mapping: Mapping) -> Mapping:
        pid, is_file = mapping.pid, mapping.path.startswith("/") and mapping.path[1:2] != "/"
        if is_file and self._identifies and not mapping.build_id:
            mapping = self._builds.with_checksum(mapping)
        elif mapping.path == VDSO and self._identifies and not self._is_guest:
            mapping = self._builds.with_vdso_id(mapping)
        if mapping.build_id or mapping.checksum:
            build = self._builds.waiting(mapping) if is_file and self._caches else None
            if build and self._is_trace:
                self._builds.keep(build)
            elif build:
                pages = mapping.start >> PAGE_SHIFT, mapping.start + mapping.size - 1 >> PAGE_SHIFT
                self._processes.setdefault(pid, _Process()).builds[pages] = build
                self._watch(pid)
        elif (mapping.is_anonymous or mapping.path.endswith(".dump")) and not self._is_guest:
            runtimes = self._processes.setdefault(pid, _Process()).runtimes
            if pid not in runtimes:
                from brstack.keeping.runtime import Runtime

                runtimes[pid] = Runtime(pid, None if self._is_trace else set(), self._may_look_here)
                self._watch(pid)
            runtimes[pid].take_jitdump(mapping)
        return mapping

    def _watch(self, pid: int) -> None:
        process = self._processes[pid]
        if not self._is_trace and (process.builds or process.runtimes):
            self._watched[pid] = next(self._keys)

    def _sampled(self, pid: int, page: int) -> None:
        process = self._processes[pid]
        for pages in [each for each in process.builds if each[0] <= page <= each[1]]:
            self._builds.keep(process.builds.pop(pages))
        for runtime in process.runtimes.values():
            if runtime.pages is not None:
                runtime.pages.add(page)
        if not process.builds and not process.runtimes:
            self._watched.pop(pid, None)

    def _exit(self, event: Exit) -> None:
        threads = self._threads.get(event.pid, {event.pid})
        threads.discard(event.tid)
        if not threads:
            self._forget(event.pid)

    def _forget(self, pid: int) -> None:
        self._watched.pop(pid, None)
        self._threads.pop(pid, None)
        process = self._processes.pop(pid, None)
        for runtime in process.runtimes.values() if process else ():
            runtime.users -= 1
            if not runtime.users and (dump := runtime.names()):
                self._names[runtime.pid] = dump
