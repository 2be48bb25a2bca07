"""Writes a trace as the branch-stack samples of a perf.data."""

from collections.abc import Iterable, Iterator

from brstack.execution.replay import ThreadChoice
from brstack.formats.perf_data.encode import check_depth
from brstack.formats.perf_data.writer import Writer
from brstack.model.description import Description
from brstack.model.errors import BrstackError
from brstack.model.events import Event, Mapping
from brstack.model.runs import RunBatch
from brstack.stream.from_trace import DEPTH, as_samples
from brstack.stream.pieces import Cutter


def write_samples(
    events: Iterable[Event],
    description: Description,
    output: str,
    choice: ThreadChoice,
    period: int | None,
    depth: int | None,
) -> int:
    """By default the period is the depth, so that every branch is in one sample."""
    depth = depth or DEPTH
    period = period or depth
    check_depth(depth)
    event = description.events[0]._replace(period=period)
    writer = Writer(output, description._replace(events=(event,), is_trace=False))
    try:
        for each in as_samples(_chosen(events, description, choice), period, depth):
            writer.write(each)
        choice.require_thread()
    except BaseException:
        writer.abandon()
        raise
    writer.close()
    if writer.failure:
        raise BrstackError(f"cannot write {output}: {writer.failure.strerror}")
    return writer.samples


def _chosen(
    events: Iterable[Event], description: Description, choice: ThreadChoice
) -> Iterator[Event]:
    cutter = Cutter()
    for event in events:
        if isinstance(event, RunBatch):
            pieces = (piece for piece in cutter.cut(event) if choice.takes(piece.tid))
            yield from (RunBatch(piece.headers, piece.entries) for piece in pieces)
        elif isinstance(event, Mapping) and not event.build_id:
            yield event._replace(build_id=description.build_ids.get(event.path, b""))
        else:
            yield event
