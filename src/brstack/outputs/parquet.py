"""Writes Arrow rows as a Parquet file."""

from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    import pyarrow

_GROUP_ROWS = 1 << 18


def write_parquet(rows: "pyarrow.RecordBatchReader", file: BinaryIO) -> int:
    """Gives the number of rows."""
    import pyarrow.parquet

    total = 0
    group: list[pyarrow.RecordBatch] = []
    with pyarrow.parquet.ParquetWriter(file, rows.schema, compression="zstd") as writer:

        def flush() -> None:
            table = pyarrow.Table.from_batches(group, rows.schema)
            writer.write_table(table.unify_dictionaries().combine_chunks())
            group.clear()

        flushed = 0
        for batch in rows:
            group.append(batch)
            total += batch.num_rows
            if total - flushed >= _GROUP_ROWS or len(group) >= 1024:
                flush()
                flushed = total
        flush()
    return total
