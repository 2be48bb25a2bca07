"""What `info` says of a file."""

import shlex
from typing import NamedTuple

from brstack.model.description import Description, SampledEvent
from brstack.util.text import printable

_LISTED = 20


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
        own = self._asdict() | {"binaries": [binary._asdict() for binary in self.binaries]}
        del own["description"]
        return json.dumps(_as_text(header | own), indent=2)

    def facts(self) -> list[tuple[str, str]]:
        about = self.description
        samples = None if about.is_trace else self.samples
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
            ("branches", f"{self.branches}{depth}"),
            ("recorded", ", ".join(self.recorded)),
            ("ranges", ranges if self.branches else None),
        ]
        return [(name, printable(str(value))) for name, value in facts if value not in (None, "")]

    def __str__(self) -> str:
        lines = [f"{name:12}{value}" for name, value in self.facts()]
        if self.binaries:
            lines += ["", f"{'branches':>12}  {'symbols':>7}  {'build id':40}  binary"]
        for path, build_id, branches, symbols in self.binaries[:_LISTED]:
            lines.append(f"{branches:12}  {symbols or '-':>7}  {build_id or '-':40}  {path}")
        if len(self.binaries) > _LISTED:
            lines.append(f"and {len(self.binaries) - _LISTED} more; --format json lists all")
        return "\n".join(map(printable, lines))


def _as_text(value: object) -> object:
    """Bytes that are not UTF-8 would become lone surrogates, which strict parsers refuse."""
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return printable(value) if isinstance(value, str) else value


def _event(event: SampledEvent) -> str:
    parts = [event.name]
    if event.frequency:
        parts.append(f"{event.frequency} Hz")
    elif event.period:
        parts.append(f"period {event.period}")
    if "brstack" in event.fields:
        parts.append(f"branch filter {event.branch_filter.words or 'not recorded'}")
    return ", ".join(parts)
