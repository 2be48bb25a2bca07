"""What `info` says of a file."""

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from brstack.model.description import Description, SampledEvent
from brstack.util.records import as_plain
from brstack.util.text import printable

if TYPE_CHECKING:
    from brstack.execution.endings import ProcessEnd

_LISTED = 20
_MOST_ENDINGS = 5


class BinarySummary(NamedTuple):
    """One binary of a recording, as `info` lists it.

    `branches` counts those that land in it. `symbols` is 0 if its file was not found.
    """

    path: str
    build_id: str
    branches: int
    symbols: int


class Summary(NamedTuple):
    """The result of `info`: what a recording or merged profile holds.

    Whatever a file does not keep is None. `recorded` lists what its entries hold.
    `instructions` is for traces and counts, which are `exact`, or `short` if a part is missing.
    `endings` and `signals`, a count by name, are a trace's.
    """

    description: Description
    samples: int
    branches: int
    contiguous: bool
    recorded: tuple[str, ...]
    binaries: tuple[BinarySummary, ...]
    seconds: float | None = None
    processes: int | None = None
    threads: int | None = None
    lost: int | None = None
    recordings: int | None = None
    instructions: int | None = None
    exact: bool = False
    short: bool = False
    signals: Mapping[str, int] | None = None
    endings: "tuple[ProcessEnd, ...] | None" = None

    def to_json(self) -> str:
        import json

        header = self.description._asdict()
        del header["build_ids"]
        header["accuracy"] = self.description.accuracy._asdict()
        header["events"] = [
            {
                "name": event.name,
                "branch_filter": event.branch_filter.words if "brstack" in event.fields else None,
                "period": event.period,
                "frequency": event.frequency,
            }
            for event in self.description.events
        ]
        own = self._asdict()
        del own["description"]
        return json.dumps(as_plain(header | own), indent=2)

    def facts(self) -> list[tuple[str, str]]:
        about = self.description
        samples = None if self.exact else self.samples
        depth = f" ({self.branches / samples:.1f} a sample)" if samples else ""
        ranges = "yes" if self.contiguous else "no: branches were filtered"
        facts = [
            ("format", about.format),
            ("recordings", self.recordings),
            ("recorder", about.recorder),
            ("engine", about.engine),
            ("command", shlex.join(about.command_line)),
            ("host", " ".join(filter(None, (about.hostname, about.arch, about.os_release)))),
            ("processor", about.cpu),
            *(("event", _event(event)) for event in about.events),
            ("duration", None if self.seconds is None else f"{self.seconds:.3f} s"),
            ("processes", self.processes),
            ("threads", self.threads),
            ("samples", samples),
            ("lost", self.lost),
            ("accuracy", str(about.accuracy)),
            ("counts", self.exact * "exact" + self.short * ", but of only a part of the run"),
            ("instructions", self.instructions),
            ("branches", f"{self.branches}{depth}"),
            ("recorded", ", ".join(self.recorded)),
            ("ranges", ranges if self.branches else None),
            ("signals", ", ".join(f"{n} {name}" for name, n in (self.signals or {}).items())),
            *(("ending", text) for text in _endings(self.endings or ())),
        ]
        return [(name, printable(str(value))) for name, value in facts if value not in (None, "")]

    def __str__(self) -> str:
        lines = [f"{name:11} {value}" for name, value in self.facts()]
        if self.binaries:
            lines += ["", f"{'branches':>12}  {'symbols':>7}  {'build id':40}  binary"]
        for path, build_id, branches, symbols in self.binaries[:_LISTED]:
            lines.append(f"{branches:12}  {symbols or '-':>7}  {build_id or '-':40}  {path}")
        if len(self.binaries) > _LISTED:
            lines.append(f"and {len(self.binaries) - _LISTED} more; --format json lists all")
        return "\n".join(map(printable, lines))


def _endings(ends: "tuple[ProcessEnd, ...]") -> list[str]:
    """Of many, those that failed come first."""
    if len(ends) <= _MOST_ENDINGS:
        return list(map(str, ends))
    worst = sorted(ends, key=lambda end: (not end.has_crashed, not end.signal, not end.status))
    more = f"and {len(ends) - _MOST_ENDINGS} more; --format json lists all"
    return [*map(str, worst[:_MOST_ENDINGS]), more]


def _event(event: SampledEvent) -> str:
    parts = [event.name]
    if event.frequency:
        parts.append(f"{event.frequency} Hz")
    elif event.period:
        parts.append(f"period {event.period}")
    if "brstack" in event.fields:
        parts.append(f"branch filter {event.branch_filter.words or 'not recorded'}")
    return ", ".join(parts)
