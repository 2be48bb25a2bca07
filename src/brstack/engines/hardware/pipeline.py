"""Carries records from the rings to the sink: parsed, put in order, filtered and counted."""

import os
import time
from collections.abc import Iterable

from brstack.engines.common.output import Output
from brstack.engines.common.own_view import OwnSpaces
from brstack.engines.common.request import Sink
from brstack.engines.hardware.existing import BuildIds
from brstack.engines.hardware.plan import Plan
from brstack.formats.perf_data.abi import Record
from brstack.formats.perf_data.decoder import Decoder
from brstack.model.errors import warn
from brstack.model.events import Event, Lost, Mapping
from brstack.model.runs import RunBatch
from brstack.stream.filter import RunFilter


class Pipeline:
    """Turns the kernel's raw records into the recording's events, and tells of any that it lost.

    `may_look_here` says that the processes descend from the recorder, and started with its files.
    """

    def __init__(
        self, plan: Plan, depth: int | None, sink: Sink, may_look_here: bool = False
    ) -> None:
        self.output = Output(sink)
        self._decoder = Decoder([plan.events[0].attr])
        self._build_ids = BuildIds()
        self._spaces = OwnSpaces(may_look_here, os.uname().release)
        self._sees_kernel = plan.sees_kernel
        self._filter = RunFilter(
            plan.software_filter,
            self._spaces,
            plan.machine,
            depth,
            user_runs_only=not plan.sees_kernel,
        )
        self._samples = self._lost = 0
        self._has_branches = False

    def write(self, events: Iterable[Event]) -> None:
        """Takes events that are in order already."""
        for event in events:
            if isinstance(event, RunBatch):
                self._samples += len(event)
                self._has_branches |= len(event.entries) > 0
                self.output.write(self._filter.apply(event))
                continue
            if isinstance(event, Mapping):
                if event.pid < 0 and not self._sees_kernel:
                    continue
                event = self._build_ids.add_to(event)
            elif isinstance(event, Lost):
                self._lost += event.number
            self._spaces.apply(event)
            self.output.write(event)

    def round(self, drained: Iterable[bytes]) -> None:
        """Takes what one pass over all the CPUs' rings found."""
        for records in drained:
            self._decoder.feed(records)
        self.write(self._decoder.end_round())
        self.output.end_round(time.monotonic_ns())

    def finish(self, lost_in_all: int = 0) -> None:
        """Writes what is still held back. `lost_in_all` is the kernel's own count of losses."""
        self.write(self._decoder.finish())
        if lost_in_all > self._lost:
            # The kernel reports a loss only when a later record finds room.
            self.write([Lost(0, 0, 0, lost_in_all - self._lost)])
        self.output.end_round(time.monotonic_ns())
        self._filter.warn()
        if self._samples and not self._has_branches:
            warn(
                "every sample's branch stack is empty: if this is a virtual machine, its branch "
                "buffer does not work, so use a bare-metal instance or another --engine"
            )
        if self._lost:
            share = self._lost / (self._lost + self._samples)
            warn(f"lost {self._lost:,} records ({share:.1%}): sample less often, with -F or -c")
        if throttled := self._decoder.counts.get(Record.THROTTLE):
            warn(
                f"the kernel paused sampling {throttled:,} times: sample less often, "
                "or raise kernel.perf_event_max_sample_rate"
            )
