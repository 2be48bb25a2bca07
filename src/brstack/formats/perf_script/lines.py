"""The parts of a line that are not branch entries: a sample's first fields, and other records."""

import os
import re
from typing import NamedTuple

from brstack.model.events import Comm, Exit, Fork, Lost, Mapping, SideBand

# perf right-aligns an ip in 17 columns, which tells it from a number or a name.
IP_COLUMN = b" (?:%b)" % b"|".join(b"%b[0-9a-f]{%d}" % (b" " * n, 16 - n) for n in range(16))
# A data address comes just before it, in 16.
_IP = re.compile(rb"(?:%b(?![^ ])){1,2}" % IP_COLUMN)
_LONGEST_START = 1024
# A thread's name is right-aligned in 16 columns, so it may hold spaces and numbers.
COMM_COLUMN = re.compile(rb"(?= +(?![-\d/.]+[: ]|\[-?\d+\] )\S).{15}[^ ](?: |\Z)(?<![:\]] )")
_SQUEEZED_IP = re.compile(rb"(?:^| )([0-9a-f]{1,16})\Z")
_TASK = re.compile(rb"(-?\d{1,10})(?:/(-?\d{1,10}))?")
_CPU = re.compile(rb"\[(-?\d{1,9})\]")
_TIME = re.compile(rb"(\d{1,10})\.(\d{6}|\d{9}):")
_PERIOD = re.compile(rb" (?=[ \d]{9}\d )( *\d+) +(?:\S+: +)?\Z")

_NUMBER = rb"((?:0x)?[0-9a-f]{1,16})"
_ID = rb"(-?\d{1,10})"
_MAPPING = re.compile(
    rb"MMAP2? %b/%b: \[%b\(%b\) @ %b" % (_ID, _ID, _NUMBER, _NUMBER, _NUMBER)
    + rb"(?: ([0-9a-f]{1,8}):([0-9a-f]{1,8}) (\d{1,20}) (\d{1,20})| <((?:[0-9a-f]{2}){0,20})>)?"
    + rb"\]: (\S+) (.*)"
)
_COMM = re.compile(rb"COMM( exec)?: (.*):%b(?:/%b)?" % (_ID, _ID))
_TASK_CHANGE = re.compile(rb"(FORK|EXIT)\(%b:%b\):\(%b:%b\)" % ((_ID,) * 4))
_LOST = re.compile(rb"LOST lost (\d{1,19})")


class Start(NamedTuple):
    """A sample's first fields. A lone number for the task is taken as its `tid`."""

    comm: bytes = b""
    pid: int | None = None
    tid: int | None = None
    cpu: int | None = None
    time: int | None = None
    period: int | None = None
    event: bytes = b""
    ip: int | None = None


def read_start(text: bytes, before_entries: bool = False) -> Start:
    ip = None
    if match := _IP.search(text, 0, _LONGEST_START):
        ip, text = int(match[0][-16:], 16), text[: match.start()]
    elif before_entries and (match := _SQUEEZED_IP.search(text)):
        # Every other field ends with a space of its own.
        ip, text = int(match[1], 16), text[: match.start()]
    column = COMM_COLUMN.match(text)
    words = text[column.end() if column else 0 :].split()
    if not words and not column:
        return Start(ip=ip)
    event, pid, tid, cpu, time, period = b"", None, None, None, None, None
    if words and words[-1].endswith(b":") and not _TIME.fullmatch(words[-1]):
        event = words.pop()[:-1]
    if words and words[-1].isdigit() and len(words[-1]) < 20 and _is_period(text, words):
        period = int(words.pop())
    if words and (match := _TIME.fullmatch(words[-1])):
        time = int(match[1] + match[2].ljust(9, b"0"))
        words.pop()
    if words and (match := _CPU.fullmatch(words[-1])):
        cpu = int(match[1])
        words.pop()
    if words and (match := _TASK.fullmatch(words[-1])):
        pid, tid = (int(match[1]), int(match[2])) if match[2] else (None, int(match[1]))
        words.pop()
    name = b" ".join([column[0].strip(), *words] if column else words)
    return Start(name, pid, tid, cpu, time, period, event, ip)


def _is_period(text: bytes, words: list[bytes]) -> bool:
    """A period follows a time or a cpu, or else is right-aligned in 10 columns."""
    follows_moment = len(words) > 1 and words[-2].endswith((b":", b"]"))
    return follows_moment or bool(_PERIOD.search(b" " + text[-512:]))


def read_record(text: bytes, start: Start) -> SideBand | None:
    """Reads what follows `PERF_RECORD_`. Records of other kinds give None."""
    time = start.time or 0
    if match := _MAPPING.fullmatch(text):
        return _mapping(match, time)
    text = text.rstrip()
    if match := _COMM.fullmatch(text):
        pid, tid = int(match[3]), int(match[4] or match[3])
        return Comm(time, pid, tid, os.fsdecode(match[2]), bool(match[1]))
    if match := _TASK_CHANGE.fullmatch(text):
        pid, tid, parent_pid, parent_tid = map(int, match.groups()[1:])
        return (Fork if match[1] == b"FORK" else Exit)(time, pid, tid, parent_pid, parent_tid)
    if match := _LOST.fullmatch(text):
        return Lost(time, start.pid or start.tid or 0, start.tid or 0, int(match[1]))
    return None


def _mapping(match: re.Match[bytes], time: int) -> Mapping:
    pid, tid, start, size, offset, major, minor, inode, generation, build_id, rights, path = (
        match.groups(b"")
    )
    is_brief = len(rights) == 1
    letters = b"r" + rights if is_brief else rights
    return Mapping(
        time,
        int(pid),
        int(tid),
        int(start, 16),
        int(size, 16),
        int(offset, 16),
        os.fsdecode(path.rstrip()),
        protection=sum(1 << bit for bit, letter in enumerate(b"rwx") if letter in letters),
        shared=rights.endswith(b"s"),
        major=int(major or b"0", 16),
        minor=int(minor or b"0", 16),
        inode=int(inode or b"0"),
        build_id=bytes.fromhex(build_id.decode()),
        generation=int(generation or b"0"),
        is_brief=is_brief,
    )
