"""What /proc says about a process."""

import mmap
import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from brstack.model.events import Mapping

ANONYMOUS = "//anon"
_KERNEL_WORKER = 0x4010  # PF_USER_WORKER and PF_IO_WORKER
_FORKED_WITHOUT_EXEC = 0x40
_LAST_RAN = re.compile(r"^se\.exec_start *: *(\d+)\.(\d{6})$", re.MULTILINE)
_EXECUTABLE_LINE = re.compile(r"^[^ ]+ ..x.*", re.MULTILINE)


class Area(NamedTuple):
    """One line of /proc/PID/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    major: int
    minor: int
    inode: int
    path: str

    @property
    def executable(self) -> bool:
        return "x" in self.permissions

    def mapping(self, time: int, pid: int, build_id: bytes = b"") -> Mapping:
        """The event that the kernel would have sent when this area was mapped."""
        bits = zip("rwx", (mmap.PROT_READ, mmap.PROT_WRITE, mmap.PROT_EXEC), strict=True)
        anonymous = not self.path or self.path.startswith("[anon:")
        return Mapping(
            time=time,
            pid=pid,
            tid=pid,
            start=self.start,
            size=self.end - self.start,
            offset=self.start if anonymous else self.offset,
            path=ANONYMOUS if anonymous else self.path,
            protection=sum(bit for letter, bit in bits if letter in self.permissions),
            shared="s" in self.permissions,
            major=self.major,
            minor=self.minor,
            inode=self.inode,
            build_id=build_id,
        )


def read(tid: int, name: str) -> str:
    # A file object would double the cost, and the software engine does this for each exec.
    descriptor = os.open(f"/proc/{tid}/{name}", os.O_RDONLY)
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(descriptor, 1 << 16), b"")))
    finally:
        os.close(descriptor)


def areas(tid: int, *, executable_only: bool = False) -> list[Area]:
    text = read(tid, "maps")
    lines = _EXECUTABLE_LINE.findall(text) if executable_only else text.split("\n")[:-1]
    return list(map(parse_area, lines))


@lru_cache(maxsize=4096)  # forks have the same lines, and each process is read many times
def parse_area(line: str) -> Area:
    span, permissions, offset, device, inode, *path = line.split(None, 5)
    start, _, end = span.partition("-")
    major, _, minor = device.partition(":")
    numbers = int(offset, 16), int(major, 16), int(minor, 16), int(inode)
    return Area(int(start, 16), int(end, 16), permissions, *numbers, "".join(path))


def status(tid: int, only: tuple[str, ...] = ()) -> dict[str, str]:
    """With `only`, just those fields, which is quicker. The first of the file's is not found so."""
    text = read(tid, "status")
    if not only:
        return parse_status(text)
    starts = ((name, text.find(f"\n{name}:")) for name in only)
    return {
        name: text[start + len(name) + 2 : text.find("\n", start + 1)].strip()
        for name, start in starts
        if start >= 0
    }


def parse_status(text: str) -> dict[str, str]:
    lines = (line.partition(":") for line in text.split("\n"))
    return {name: value.strip() for name, _, value in lines}


def name(tid: int) -> str:
    return read(tid, "comm")[:-1]


def threads(pid: int) -> list[int]:
    return sorted(map(int, os.listdir(f"/proc/{pid}/task")))


class Stat(NamedTuple):
    """Some of /proc/PID/stat."""

    state: str
    parent: int
    flags: int
    faults: int
    threads: int
    ignored_signals: int
    caught_signals: int
    # Of the children that it has waited for, so it grows with each.
    child_faults: int
    # The one that it last ran on.
    processor: int

    @property
    def is_kernel_worker(self) -> bool:
        """io_uring and vhost give a process threads that never run its code, and never stop."""
        return bool(self.flags & _KERNEL_WORKER)

    @property
    def is_fresh_fork(self) -> bool:
        return bool(self.flags & _FORKED_WITHOUT_EXEC)

    def catches(self, number: int) -> bool:
        return bool(self.caught_signals >> number - 1 & 1)


def stat(pid: int, tid: int = 0) -> Stat:
    """Of one thread, or else summed over the process."""
    words = read(pid, f"task/{tid}/stat" if tid else "stat").rpartition(")")[2].split()
    faults = int(words[7]) + int(words[9])
    threads, ignored, caught, child_faults = map(int, (words[17], *words[30:32], words[8]))
    state, parent, flags, processor = words[0], int(words[1]), int(words[6]), int(words[36])
    return Stat(state, parent, flags, faults, threads, ignored, caught, child_faults, processor)


def schedule(tid: int) -> tuple[int, int]:
    """A thread's nanoseconds on a processor and waiting for one; 0 if the kernel keeps none."""
    with suppress(OSError):
        ran, waited, _ = read(tid, "schedstat").split()
        return int(ran), int(waited)
    return 0, 0


def last_ran(tid: int) -> int:
    """In nanoseconds, by the clock of the processor that the thread last ran on; or else 0."""
    found = _LAST_RAN.search(read(tid, "sched"))
    return int(found[1] + found[2]) if found else 0


def children(pid: int, tid: int = 0) -> list[int]:
    """Of one thread, or else of them all."""
    found: list[int] = []
    for each in [tid] if tid else threads(pid):
        with suppress(OSError):
            found += map(int, read(pid, f"task/{each}/children").split())
    return found


def lists_children() -> bool:
    return os.path.exists("/proc/thread-self/children")


def newest_pid() -> str:
    """It changes whenever the machine starts a process or a thread."""
    return read(os.getpid(), "../loadavg").split()[4]


def program_inode(tid: int) -> int:
    return os.stat(f"/proc/{tid}/exe").st_ino
