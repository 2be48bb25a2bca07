"""Writes Arrow rows as a Parquet file."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    import pyarrow

_GROUP_ROWS = 1 << 17
_GROUP_BATCHES = 1024


def write_parquet(rows: "pyarrow.RecordBatchReader", file: BinaryIO) -> int:
    """Returns the number of rows. A second thread encodes one group while the next is made."""
    import pyarrow.parquet

    texts = [field.name for field in rows.schema if isinstance(field.type, pyarrow.DictionaryType)]
    writer = pyarrow.parquet.ParquetWriter(
        file, rows.schema, compression="zstd", use_dictionary=texts
    )

    def write(group: list[pyarrow.RecordBatch]) -> None:
        table = pyarrow.Table.from_batches(group, rows.schema)
        writer.write_table(table.unify_dictionaries().combine_chunks())

    count = 0
    with writer, ThreadPoolExecutor(1) as thread:
        writing: Future[None] = thread.submit(lambda: None)
        for group in _groups(rows):
            count += sum(batch.num_rows for batch in group)
            writing.result()
            writing = thread.submit(write, group)
        writing.result()
    return count


def _groups(rows: "pyarrow.RecordBatchReader") -> Iterator[list["pyarrow.RecordBatch"]]:
    group, size = [], 0
    for batch in rows:
        group.append(batch)
        size += batch.num_rows
        if size >= _GROUP_ROWS or len(group) >= _GROUP_BATCHES:
            yield group
            group, size = [], 0
    yield group
