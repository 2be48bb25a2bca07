"""Collects the names that one process's runtime writes for its generated code."""

import os
import time
from bisect import bisect_left
from contextlib import suppress

from brstack.engines.common import procfs
from brstack.engines.common.held_files import Bookmark, Held
from brstack.engines.common.process_files import beneath, mapped_file
from brstack.model.errors import FormatError
from brstack.model.events import Mapping
from brstack.stream.pages import PAGE_SHIFT
from brstack.symbols import generated
from brstack.symbols.elf import open_regular
from brstack.symbols.generated import Function


class Runtime:
    """A process that generates code. `pages` are those with samples, or None to want them all.

    It remembers the process's /tmp, since some runtimes write their map only as they exit.
    """

    def __init__(self, pid: int, pages: set[int] | None, may_look_here: bool) -> None:
        self.pid, self.pages = pid, pages
        # How many processes have its code: forks inherit that.
        self.users = 1
        self._may_look_here = may_look_here
        self._own_pid, self._began = pid, time.monotonic_ns()
        self._tmp: Bookmark | None = None
        self._dump: tuple[Bookmark, str] | None = None
        if not self.look() and may_look_here:
            with suppress(OSError):
                self._tmp = Bookmark(Held.at("/tmp"), pid)

    def look(self) -> bool:
        """Finds the files as the process now sees them. False if it has ended."""
        try:
            pids = procfs.status(self.pid, ("NSpid",)).get("NSpid", str(self.pid))
            root = f"/proc/{self.pid}/root"
            os.stat(root)
        except OSError:
            return False
        self._own_pid = int(pids.split()[-1])
        with suppress(OSError):
            self._tmp = Bookmark(Held(beneath(root, "tmp")), self.pid)
        # Some engines tell only of the mappings whose code has run.
        with suppress(OSError):
            for line in () if self._dump else procfs.read(self.pid, "maps").split("\n"):
                if line.endswith(".dump"):
                    self.take_jitdump(procfs.parse_area(line).mapping(0, self.pid))
        return True

    def take_jitdump(self, mapping: Mapping) -> None:
        """A runtime maps its jitdump file, just to say where it is."""
        if generated.JITDUMP_PATH.fullmatch(mapping.path):
            with suppress(OSError), mapped_file(mapping, may_look_here=self._may_look_here) as path:
                self._dump = Bookmark(Held.at(path), self.pid), mapping.path

    def names(self) -> bytes:
        """The wanted functions so far, as one jitdump; or nothing."""
        functions: list[Function] = []
        name = generated.perf_map_path(self._own_pid)
        with suppress(OSError, FormatError):
            if self._tmp and self.pages != set():
                tmp = self._tmp.open()
                found = Held(beneath(tmp.path, os.path.basename(name)))
                with open_regular(found.path) as file:
                    functions += generated.read_perf_map(file, name)
        with suppress(OSError, FormatError):
            if self._dump and self.pages != set():
                found = self._dump[0].open()
                with open_regular(found.path) as file:
                    functions += generated.read_jitdump(file, self._dump[1])
        # What was replaced before recording began has no samples. A reader warns of the rest.
        earlier = generated.standing(each for each in functions if each.time < self._began)
        functions = earlier + [each for each in functions if each.time >= self._began]
        if self.pages is not None:
            pages = sorted(self.pages)
            functions = [each for each in functions if _has_any(each, pages)]
        return generated.as_jitdump(functions) if functions else b""


def _has_any(function: Function, pages: list[int]) -> bool:
    first, last = function.start >> PAGE_SHIFT, function.start + function.size - 1 >> PAGE_SHIFT
    return bisect_left(pages, first) < bisect_left(pages, last + 1)
