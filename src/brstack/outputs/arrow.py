"""A recording's branches as Arrow rows."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy

from brstack.model import branch
from brstack.model.branch import BranchType, Privilege, Speculation
from brstack.model.description import Description
from brstack.model.events import Event
from brstack.model.filters import BranchFilter
from brstack.model.runs import CONTIGUOUS, RunBatch
from brstack.util.libraries import needs_library
from brstack.util.text import printable

with needs_library("pyarrow", "writing Arrow or Parquet"):
    import pyarrow

if TYPE_CHECKING:
    from brstack.symbols.spaces import AddressSpaces

FORMAT_VERSION = "1"

_Array = numpy.ndarray[Any, Any]
_OF_RUN = {"time": "u8", "pid": "i4", "tid": "i4", "cpu": "i4", "ip": "u8", "period": "u8"}
_BITS = {
    "mispredicted": branch.MISPREDICTED,
    "predicted": branch.PREDICTED,
    "not_taken": branch.NOT_TAKEN,
    "in_transaction": branch.IN_TRANSACTION,
    "abort": branch.ABORT,
}


def branch_rows(
    events: Iterable[Event], describe: Callable[[], Description], spaces: "AddressSpaces | None"
) -> pyarrow.RecordBatchReader:
    """With `spaces`, which must be kept up to date with the events, rows have names too."""
    empty = _rows(RunBatch(b"", b""), 0, describe(), spaces)
    schema = empty.schema.with_metadata({"brstack.format": FORMAT_VERSION})

    def batches() -> Iterator[pyarrow.RecordBatch]:
        samples = 0
        for event in events:
            if isinstance(event, RunBatch):
                yield _rows(event, samples, describe(), spaces)
                samples += len(event)

    return pyarrow.RecordBatchReader.from_batches(schema, batches())


def _rows(
    batch: RunBatch, first_sample: int, description: Description, spaces: "AddressSpaces | None"
) -> pyarrow.RecordBatch:
    runs, branches, types = batch.runs, batch.branches, batch.types
    counts = runs["count"].astype("i8")
    starts = counts.cumsum() - counts
    position = numpy.arange(counts.sum()) - starts.repeat(counts)
    picked: _Array | slice = slice(len(position))
    if not numpy.array_equal(starts, runs["first"]):
        picked = runs["first"].astype("i8").repeat(counts) + position
    source, target, flags = (branches[field][picked].copy() for field in branch.Branch._fields)
    columns: dict[str, object] = {
        "sample": numpy.arange(first_sample, first_sample + len(runs)).repeat(counts),
        "position": position.astype("i4"),
        **{name: runs[name].astype(kind).repeat(counts) for name, kind in _OF_RUN.items()},
        "event": _texts(runs["event"].repeat(counts), (e.name for e in description.events)),
        "contiguous": (runs["flags"] & CONTIGUOUS != 0).repeat(counts),
        "source": source,
        "target": target,
        "type": _choices(types[picked], BranchType),
        **{name: flags & bit != 0 for name, bit in _BITS.items()},
        "cycles": (flags >> branch.CYCLES_SHIFT).astype("u2"),
        "speculation": _choices(flags >> branch.SPECULATION_SHIFT & 3, Speculation),
        "privilege": _choices(flags >> branch.PRIVILEGE_SHIFT & 7, Privilege),
        "flags": flags,
    }
    if any(BranchFilter.COUNTER in event.branch_filter for event in description.events):
        counters = numpy.frombuffer(batch.counters or bytes(8 * len(branches)), "u8")
        columns["counters"] = counters[picked]
    if spaces:
        tids, which = numpy.unique(runs["tid"], return_inverse=True)
        columns["comm"] = _texts(which.repeat(counts), map(spaces.comm, tids.tolist()))
        pids = runs["pid"].repeat(counts)
        for end, addresses in ("source", source), ("target", target):
            columns[f"{end}_symbol"], columns[f"{end}_dso"] = _names(spaces, pids, addresses)
    return pyarrow.RecordBatch.from_pydict(columns)


def _names(spaces: "AddressSpaces", pids: _Array, addresses: _Array) -> tuple[object, object]:
    """The symbol and the binary of each address, looking up each stretch of a symbol once."""
    indices = numpy.zeros(len(addresses), "i4")
    symbols: list[bytes] = []
    binaries: list[bytes] = []
    for pid in numpy.unique(pids).tolist():
        rows, space = pids == pid, spaces.of(pid)
        distinct = pyarrow.array(addresses[rows]).dictionary_encode()
        values, firsts = distinct.dictionary.to_numpy(), []
        ordered, at = numpy.sort(values).tolist(), 0
        while at < len(ordered):
            _, last, name, _ = space.symbol_extent(ordered[at])
            firsts.append(ordered[at])
            symbols.append(name)
            binaries.append(space.dso(ordered[at]))
            at = bisect_right(ordered, last, at + 1)
        stretches = numpy.array(firsts, "u8").searchsorted(values, "right") - 1
        indices[rows] = (stretches + len(symbols) - len(firsts))[distinct.indices.to_numpy()]
    first, second = (
        pyarrow.array(texts, pyarrow.string()).dictionary_encode().take(indices)
        for texts in (symbols, binaries)
    )
    return first, second


def _choices(numbers: _Array, members: Iterable[IntEnum]) -> pyarrow.Array:
    """The members' names. A number from a later kernel gets the first, which is `unknown`."""
    names = pyarrow.array([member.name for member in members])
    indices = numbers.astype("i1")
    indices *= indices < len(names)
    return pyarrow.DictionaryArray.from_arrays(indices, names, safe=False)


def _texts(indices: _Array, texts: Iterable[str]) -> pyarrow.Array:
    # pandas refuses a dictionary that holds a text twice.
    distinct = pyarrow.array([*map(printable, texts)], pyarrow.string()).dictionary_encode()
    return distinct.take(indices)
