"""A trace's calls as Arrow rows."""

from collections.abc import Iterator

import numpy

from brstack.execution.call_rows import FIELDS, ROW
from brstack.execution.calls import CallStacks
from brstack.execution.replay import Execution
from brstack.util.libraries import needs_library

with needs_library("pyarrow", "giving calls as an Arrow table"):
    import pyarrow

_ROW = numpy.dtype([(field, "i8") for field in FIELDS])
_TEXT = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
_SCHEMA = pyarrow.schema(
    {"tid": pyarrow.int32(), "depth": pyarrow.int32(), "binary": _TEXT, "name": _TEXT}
    | dict.fromkeys(FIELDS[2:-1], pyarrow.int64())
    | {"began_earlier": pyarrow.bool_()}
)
# Each batch has its own dictionaries, so it should be much longer than they are.
_BATCH_BYTES = ROW.size << 18


def call_table(execution: Execution) -> pyarrow.RecordBatchReader:
    stacks = CallStacks(execution)

    def batch(parts: list[tuple[int, bytes]]) -> pyarrow.RecordBatch:
        rows = numpy.frombuffer(b"".join(part for _, part in parts), _ROW)
        tids = numpy.array([tid for tid, _ in parts], "u8").astype("i4")
        labels = pyarrow.array(rows["label"].astype("i4"))
        # pandas refuses a dictionary that holds a text twice.
        texts = (
            pyarrow.array(each).dictionary_encode() for each in zip(*stacks.labels, strict=True)
        )
        columns = [
            tids.repeat([len(part) // ROW.size for _, part in parts]),
            rows["depth"].astype("i4"),
            *(each.take(labels) for each in texts),
            *(rows[field] - execution.origin * ("instruction" in field) for field in FIELDS[2:-1]),
            rows["began_earlier"] != 0,
        ]
        return pyarrow.RecordBatch.from_arrays(columns, schema=_SCHEMA)

    def batches() -> Iterator[pyarrow.RecordBatch]:
        parts, size = [], 0
        for tid, rows in stacks.rows():
            parts.append((tid, rows))
            if (size := size + len(rows)) >= _BATCH_BYTES:
                yield batch(parts)
                parts, size = [], 0
        if size:
            yield batch(parts)

    return pyarrow.RecordBatchReader.from_batches(_SCHEMA, batches())
