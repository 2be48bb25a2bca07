"""Runs a target's cases in forked workers, and keeps one case of each kind of fault."""

import faulthandler
import mmap
import os
import re
import resource
import shutil
import time
import traceback
from pathlib import Path
from random import Random

from targets import TARGETS
from trial import fault_of

_PATIENCE = 20
_MOST_OUTPUT = 64 << 20
_CASES_A_WORKER = 2000
# The words that a worker shares with its parent.
_NEXT, _ACCEPTED = range(2)


class Campaign:
    def __init__(self, name: str, work: Path) -> None:
        self.faults: set[str] = set()
        self._name, self._work, self._case = name, work, work / "case"
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("Q")
        self._first = 0

    def run(self, first: int, count: int, seconds: float) -> None:
        self._first = self._shared[_NEXT] = first
        deadline = time.monotonic() + seconds
        while (at := self._shared[_NEXT]) < first + count and time.monotonic() < deadline:
            if not (worker := os.fork()):
                try:
                    self._work_until(min(at + _CASES_A_WORKER, first + count), deadline)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            if os.waitpid(worker, 0)[1]:
                self._keep(_last_words((self._case / "stderr").read_text(errors="replace")))
        pattern = f"{self._name}-*/kind"
        self.faults = {path.read_text() for path in (self._work / "faults").glob(pattern)}

    def summary(self) -> str:
        cases, accepted = self._shared[_NEXT] - self._first, self._shared[_ACCEPTED]
        head = f"{self._name}: {cases} cases from {self._first}, {accepted} with status 0"
        return "\n  ".join([head, *sorted(self.faults)])

    def _work_until(self, end: int, deadline: float) -> None:
        # A few bytes of a trace can rightly stand for gigabytes of text.
        resource.setrlimit(resource.RLIMIT_FSIZE, (_MOST_OUTPUT, _MOST_OUTPUT))
        while (number := self._shared[_NEXT]) < end and time.monotonic() < deadline:
            self._shared[_NEXT] += 1
            files, command = TARGETS[self._name](Random(number), self._work / "seeds")
            shutil.rmtree(self._case, ignore_errors=True)
            for name, data in {**files, "command": f"brstack {command}\n".encode()}.items():
                (self._case / name).parent.mkdir(parents=True, exist_ok=True)
                (self._case / name).write_bytes(data)
            os.chdir(self._case)
            faulthandler.dump_traceback_later(_PATIENCE, exit=True, file=2)
            fault, status = fault_of(command.split(), is_piecemeal=bool(number % 2))
            self._shared[_ACCEPTED] += not status
            if fault:
                self._keep(fault)

    def _keep(self, fault: str) -> None:
        kind = fault.splitlines()[-1]
        folder = self._work / "faults" / re.sub(r"\W+", "-", f"{self._name} {kind}")[:100]
        if not folder.exists():
            shutil.copytree(self._case, folder)
            (folder / "kind").write_text(kind)
            (folder / "fault").write_text(f"case {self._shared[_NEXT] - 1}\n{fault}\n")


def _last_words(text: str) -> str:
    """A dead worker's report, and then a line for its kind."""
    found = re.search(r"SUMMARY: AddressSanitizer: (.*)|(Timeout).*\n.*\n.*( in \w+)", text)
    return f"{text}\n{''.join(found.groups('')) if found else 'the worker died'}"
