"""A report's result, and its forms as text, CSV and JSON."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TextIO

from brstack.analysis.grouping import Value

FORMATS = ("text", "csv", "json")

# Longer names push the rest of their row along, rather than widening every row.
_WIDEST = 48
_PERCENTAGES = ("percent", "change")
_BLOCK = 4096


class Report:
    """Named columns of equal length, under some facts about the whole.

    Iterating gives each row as a dict. `total_rows` counts the rows before any limit.
    """

    def __init__(
        self,
        columns: Mapping[str, Sequence[Value]],
        facts: Mapping[str, Value],
        total_rows: int,
    ) -> None:
        self.columns = dict(columns)
        self.facts = dict(facts)
        self.total_rows = total_rows

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[dict[str, Value]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self._rows())

    def __str__(self) -> str:
        return "".join(self._text())

    def write(self, file: TextIO, format: str = "text") -> None:
        file.writelines({"text": self._text, "csv": self._csv, "json": self._json}[format]())

    def _rows(self) -> Iterator[tuple[Value, ...]]:
        return zip(*self.columns.values(), strict=True)

    def _text(self) -> Iterator[str]:
        for name, value in self.facts.items():
            if value is not None:
                yield f"# {name.replace('_', ' ')}: {_cell(name, value)}\n"
        shown = {
            name: _Column(name, values)
            for name, values in self.columns.items()
            if not values or any(value is not None for value in values)
        }
        *_, last = shown.values()
        if last.width < 0:
            last.width = 0
        template = "  ".join(column.template for column in shown.values()) + "\n"
        yield template % tuple(shown)
        lines = map(template.__mod__, zip(*(c.values for c in shown.values()), strict=True))
        while block := "".join(islice(lines, _BLOCK)):
            yield block
        if len(self) < self.total_rows:
            yield f"# {self.total_rows - len(self)} more rows; --limit 0 shows all\n"

    def _csv(self) -> Iterator[str]:
        import csv
        import io

        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(self.columns)
        writer.writerows(zip(*map(_inert, self.columns.values()), strict=True))
        yield text.getvalue()

    def _json(self) -> Iterator[str]:
        import json

        head = json.dumps({**self.facts, "total_rows": self.total_rows, "rows": []})
        yield head.removesuffix("]}")
        rows = iter(self)
        separator = "\n"
        while block := list(islice(rows, _BLOCK)):
            yield separator + json.dumps(block)[1:-1]
            separator = ",\n"
        yield "\n]}\n"


class _Column:
    """A column's values, ready for its part of a row's template. Text has a negative width."""

    def __init__(self, name: str, values: Sequence[Value]) -> None:
        kinds = set(map(type, values))
        self.values = values
        if kinds != {str}:
            # Far fewer numbers differ than there are rows.
            cells = {value: _cell(name, value) for value in set(values)}
            self.values = list(map(cells.__getitem__, values))
        longest = max(map(len, map(str, self.values)), default=0)
        self.width = max(len(name), min(longest, _WIDEST)) * (-1 if str in kinds else 1)

    @property
    def template(self) -> str:
        return f"%{self.width or ''}s"


def _cell(name: str, value: Value) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if any(word in name for word in _PERCENTAGES):
        return f"{value:+.2f}%" if name == "change" else f"{value:.2f}%"
    return f"{value:.1f}" if value >= 1 else f"{value:.4f}"


def _inert(values: Sequence[Value]) -> list[Value]:
    """A spreadsheet would run a name such as `=cmd` as a formula."""
    return [
        f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
        for value in values
    ]
