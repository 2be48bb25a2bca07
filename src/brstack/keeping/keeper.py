"""Watches a recording's events, to keep the binaries and names of the code that has samples."""

from collections import deque
from itertools import count

from brstack.engines.common.request import Notify, Request
from brstack.formats import saved_names
from brstack.keeping.builds import Build, Builds
from brstack.keeping.runtime import Runtime
from brstack.model.events import Event, Exit, Fork, Mapping
from brstack.model.runs import RunBatch
from brstack.stream.pages import PAGE_SHIFT, PageFinder

# A process's last samples may follow its exit, so it is kept until this many more have ended.
_KEPT_AFTER_EXIT = 32
_PROT_EXEC = 4


class _Process:
    def __init__(self, parent: "_Process | None" = None) -> None:
        # By their first and last pages, the mapped binaries that have had no sample yet.
        self.builds: dict[tuple[int, int], Build] = dict(parent.builds) if parent else {}
        # Code that was generated before a fork has its names in the parent's files.
        self.runtimes: dict[int, Runtime] = dict(parent.runtimes) if parent else {}
        self.has_ended = False


class Keeper:
    """What `record` and `trace` keep beside the branches, whichever engine they use.

    Without `identifies`, binaries get no checksums, and without a `cache` folder they are not
    copied. A trace needs all that is mapped; samples need only what they fall in.
    """

    def __init__(self, request: Request, identifies: bool, cache: str, notify: Notify) -> None:
        self._identifies, self._caches = identifies, identifies and bool(cache)
        self._is_trace, self._is_guest = request.complete, bool(request.kernel)
        # A command starts out with our own view of the files, and our own rights.
        self._may_look_here = not (request.pids or request.all_cpus)
        self._builds = Builds(cache, self._may_look_here, self._is_guest, notify)
        self._processes: dict[int, _Process] = {}
        self._ended: deque[tuple[int, _Process]] = deque()
        self._names: dict[int, bytes] = {}
        self._finder = PageFinder()
        # The processes whose samples are searched, each with a key that changes with its mappings.
        self._watched: dict[int, int] = {}
        self._keys = count(1)

    def follow(self, event: Event) -> Event:
        """Gives the event to store: a mapping may gain a checksum."""
        if isinstance(event, RunBatch):
            for pid, page in self._finder.new_pages(event, self._watched) if self._watched else ():
                self._sampled(pid, page)
        elif isinstance(event, Mapping) and event.pid > 0 and event.protection & _PROT_EXEC:
            return self._map(event)
        elif isinstance(event, Fork) and event.pid != event.parent_pid and not event.is_synthetic:
            self._forget(event.pid)
            if parent := self._processes.get(event.parent_pid):
                self._processes[event.pid] = _Process(parent)
                self._watch(event.pid)
        elif isinstance(event, Exit) and event.pid == event.tid:
            self._exit(event.pid)
        return event

    def saved_names(self) -> bytes:
        """What is to end a file: the names of the generated code that it has samples in."""
        names, self._names = self._names, {}
        runtimes = {each for p in self._processes.values() for each in p.runtimes.values()}
        for runtime in runtimes:
            if (owner := self._processes.get(runtime.pid)) and not owner.has_ended:
                runtime.look()
            if dump := runtime.names():
                names[runtime.pid] = dump
        return saved_names.pack(names)

    def finish(self) -> None:
        """Waits for the copies."""
        self._builds.finish()

    def _map(self, mapping: Mapping) -> Mapping:
        pid, is_file = mapping.pid, mapping.path.startswith("/") and mapping.path[1:2] != "/"
        if is_file and self._identifies and not mapping.build_id and not self._is_guest:
            mapping = self._builds.with_checksum(mapping)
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

    def _exit(self, pid: int) -> None:
        if process := self._processes.get(pid):
            process.has_ended = True
            self._ended.append((pid, process))
        if len(self._ended) > _KEPT_AFTER_EXIT:
            pid, process = self._ended.popleft()
            if self._processes.get(pid) is process:
                self._forget(pid)

    def _forget(self, pid: int) -> None:
        self._watched.pop(pid, None)
        process = self._processes.pop(pid, None)
        # A child that lives on still has the runtime, and will add to these names.
        if process and pid in process.runtimes and (dump := process.runtimes[pid].names()):
            self._names[pid] = dump
