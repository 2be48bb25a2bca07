"""Splits a long recording into files that each stand alone, as `perf record --switch-output`."""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from brstack.formats.background import Background
from brstack.formats.perf_data.writer import Writer
from brstack.model.description import Description
from brstack.model.errors import BrstackError, UsageError
from brstack.model.events import KERNEL_PID, Code, Comm, Event, Exit, Fork, Mapping
from brstack.stream.accuracy import AccuracyMeter

_BYTES = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class SwitchRule(NamedTuple):
    """When to start a new file: on a signal, at a size in bytes, or after some seconds."""

    signal: bool = False
    size: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, text: str) -> "SwitchRule":
        """Reads perf's spelling: `signal`, a size such as `100M`, or a time such as `30s`."""
        if text == "signal":
            return cls(signal=True)
        match = re.fullmatch(r"0*([1-9][0-9]{0,17})([BKMGsmhd])", text)
        if not match:
            raise UsageError(
                f"cannot switch output on {text!r}: give `signal`, a size in B, K, M or G, "
                "or a time in s, m, h or d"
            )
        number, unit = int(match[1]), match[2]
        if unit in _BYTES:
            return cls(size=number * _BYTES[unit])
        return cls(seconds=number * _SECONDS[unit])


class RotatingWriter:
    """A sink that finishes each file as PATH.<timestamp>, and keeps the newest `max_files`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        description: Description,
        rule: SwitchRule,
        *,
        max_files: int | None = None,
        build_ids: bool = True,
        background: Background | None = None,
        meter: AccuracyMeter | None = None,
        ending: Callable[[], bytes] = bytes,
        on_finished: Callable[[str], None] = lambda path: None,
    ) -> None:
        if max_files is not None and max_files < 1:
            raise UsageError("the number of files to keep must be at least 1")
        self._open = partial(
            Writer,
            description=description,
            build_ids=build_ids,
            background=background,
            meter=meter,
            ending=ending,
        )
        self._writer = self._open(path)
        if self._writer.output.is_stream:
            self._writer.abandon()
            raise UsageError("only a regular file can be switched, not a pipe or a device")
        self.paths: deque[str] = deque()
        self._path = self._writer.output.path
        self._rule = rule
        self._max_files = max_files
        self.background, self.meter = background, meter
        self._on_finished = on_finished
        self._live = _LiveTasks()
        self._earlier_samples = self._earlier_size = self._repeated_size = self._hundredths = 0
        self._began = time.monotonic()
        self._requested = False
        self._is_open = True

    @property
    def samples(self) -> int:
        return self._earlier_samples + self._writer.samples

    @property
    def size(self) -> int:
        return self._earlier_size + self._writer.size

    @property
    def failure(self) -> OSError | None:
        return self._writer.failure

    def switch(self) -> None:
        """Asks for a new file at the end of this round. A signal handler may call this."""
        self._requested = True

    def write(self, event: Event) -> None:
        self._writer.write(event)
        self._live.follow(event)

    def end_round(self) -> None:
        self._writer.end_round()
        size, seconds = self._rule.size, self._rule.seconds
        if (
            self._requested
            or (size and self._writer.size - self._repeated_size >= size)
            or (seconds and time.monotonic() - self._began >= seconds)
        ):
            self.close()
            self._start_next()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._writer.close()
        try:
            self._rename()
        except OSError as error:
            self._writer.failure = self.failure or error

    def abandon(self) -> None:
        self._is_open = False
        self._writer.abandon()

    def _rename(self) -> None:
        self._hundredths = max(self._hundredths + 1, time.time_ns() // 10**7)
        seconds, fraction = divmod(self._hundredths, 100)
        stamp = time.strftime("%Y%m%d%H%M%S", time.localtime(seconds))
        finished = f"{self._path}.{stamp}{fraction:02}"
        os.rename(self._path, finished)
        self.paths.append(finished)
        if self._max_files and len(self.paths) > self._max_files:
            # A collector may have taken it already.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.paths.popleft())
        self._on_finished(finished)

    def _start_next(self) -> None:
        if self.failure:
            raise self.failure
        try:
            writer = self._open(self._path)
        except BrstackError as error:
            self._writer.failure = OSError(str(error))
            raise self._writer.failure from None
        self._earlier_samples, self._earlier_size = self.samples, self.size
        self._writer = writer
        if self.meter:
            self.meter.reset()
        self._is_open, self._requested, self._began = True, False, time.monotonic()
        for event in self._live.events():
            writer.write(event)
        self._repeated_size = writer.size


class _LiveTasks:
    """The names and mappings of the threads that have not exited."""

    def __init__(self) -> None:
        self._names: dict[int, dict[int, str]] = {}
        self._mappings: dict[int, dict[tuple[int, int], Mapping]] = {}
        self._code: list[Code] = []

    def follow(self, event: Event) -> None:
        match event:
            case Mapping():
                mappings = self._mappings.setdefault(event.pid, {})
                mappings.pop((event.start, event.size), None)
                mappings[event.start, event.size] = event
            case Code():
                self._code += [event] if event.pid == KERNEL_PID else []
            case Comm():
                if event.is_exec:
                    self._forget(event.pid)
                self._names.setdefault(event.pid, {})[event.tid] = event.name
            case Fork():
                if event.pid != event.parent_pid and not event.is_synthetic:
                    self._mappings[event.pid] = dict(self._mappings.get(event.parent_pid, {}))
                name = self._names.get(event.parent_pid, {}).get(event.parent_tid, "")
                self._names.setdefault(event.pid, {})[event.tid] = name
            case Exit():
                threads = self._names.get(event.pid, {})
                threads.pop(event.tid, None)
                if not threads:
                    self._forget(event.pid)

    def events(self) -> Iterator[Event]:
        """The present state, dated 0 as perf dates what it finds already running."""
        for pid, threads in self._names.items():
            yield from (Comm(0, pid, tid, name) for tid, name in threads.items() if name)
        for pid, mappings in self._mappings.items():
            yield from (each._replace(time=0, pid=pid, tid=pid) for each in mappings.values())
        yield from self._code

    def _forget(self, pid: int) -> None:
        self._names.pop(pid, None)
        self._mappings.pop(pid, None)
