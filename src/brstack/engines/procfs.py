"""What /proc says about a process."""

import mmap
import os
from typing import NamedTuple

from brstack.model.events import Mapping

ANONYMOUS = "//anon"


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
    with open(f"/proc/{tid}/{name}", "rb", buffering=0) as file:
        return os.fsdecode(file.readall())


def areas(tid: int, *, executable_only: bool = False) -> list[Area]:
    lines = read(tid, "maps").split("\n")[:-1]
    return [
        parse_area(line) for line in lines if not executable_only or "x" in line.split(" ", 2)[1]
    ]


def parse_area(line: str) -> Area:
    span, permissions, offset, device, inode, *path = line.split(None, 5)
    start, end = (int(part, 16) for part in span.split("-"))
    major, minor = (int(part, 16) for part in device.split(":"))
    return Area(start, end, permissions, int(offset, 16), major, minor, int(inode), "".join(path))


def status(tid: int) -> dict[str, str]:
    return parse_status(read(tid, "status"))


def parse_status(text: str) -> dict[str, str]:
    lines = (line.partition(":") for line in text.split("\n"))
    return {name: value.strip() for name, _, value in lines}


def name(tid: int) -> str:
    return read(tid, "comm")[:-1]


def threads(pid: int) -> list[int]:
    return sorted(map(int, os.listdir(f"/proc/{pid}/task")))


def program_inode(tid: int) -> int:
    return os.stat(f"/proc/{tid}/exe").st_ino
