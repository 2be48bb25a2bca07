"""`export parquet`: one row for each recorded branch."""

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.open import Recording
from brstack.formats.whole_file import whole_file
from brstack.model.errors import UsageError
from brstack.outputs.parquet import write_parquet


def export_parquet(request: ExportRequest) -> ExportResult:
    if request.tid is not None:
        raise UsageError("export parquet takes no --tid: select on the table's tid column")
    with Recording(request.only_input, request.symbols) as recording:
        rows = recording.to_arrow(names=True)
        with whole_file(request.output) as file:
            return ExportResult(write_parquet(rows, file), "rows")
