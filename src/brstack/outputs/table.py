"""A report's result, and its forms as text, CSV, JSON and a notebook's table."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TextIO

from brstack.outputs import colour
from brstack.profile.grouping import Value

FORMATS = ("text", "csv", "json")

# The first rows set the widths. Longer names push the rest of their own row along.
_MEASURED = 1000
_WIDEST = 48
_PERCENTAGES = ("percent", "change")
_BLOCK = 4096
_IN_NOTEBOOK = 100


class Report:
    """The result of `report` or `diff`: a table that prints as text, CSV or JSON.

    Named columns of equal length, under some facts about the whole.

    Iterating gives each row as a dict. `total_rows` counts the rows before any limit.
    """

    def __init__(
        self, columns: Mapping[str, Sequence[Value]], facts: Mapping[str, Value], total_rows: int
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

    def _repr_html_(self) -> str:
        """What Jupyter shows: the first rows."""
        from html import escape

        def cell(tag: str, text: str, like: Value) -> str:
            side = "left" if isinstance(like, str) else "right"
            # Jupyter would take the text between two dollar signs for a formula.
            text = escape(text).replace("$", "<span>$</span>")
            return f'<{tag} style="text-align:{side}">{text}</{tag}>'

        shown = {name: self.columns[name][:_IN_NOTEBOOK] for name in self._shown()}
        rows = ["".join(cell("th", name, next(iter(top), "")) for name, top in shown.items())]
        for row in zip(*shown.values(), strict=True):
            pairs = zip(shown, row, strict=True)
            rows.append("".join(cell("td", _cell(name, value), value) for name, value in pairs))
        notes = list(self._notes())
        if len(rows) - 1 < self.total_rows:
            notes.insert(0, f"{self.total_rows - len(rows) + 1} more rows")
        body = "".join(f"<tr>{row}</tr>" for row in rows[1:])
        table = f"<table><thead><tr>{rows[0]}</tr></thead><tbody>{body}</tbody></table>"
        return "".join(
            (
                cell("p", "; ".join(self._facts()), ""),
                table,
                *(cell("p", note, "") for note in notes),
            )
        )

    def write(self, file: TextIO, format: str = "text") -> None:
        forms = {"text": self._text, "csv": self._csv, "json": self._json}
        is_coloured = format == "text" and colour.wants_colour(file)
        file.writelines(self._text(is_coloured) if is_coloured else forms[format]())

    def _rows(self) -> Iterator[tuple[Value, ...]]:
        return zip(*self.columns.values(), strict=True)

    def _shown(self) -> list[str]:
        return [name for name, values in self.columns.items() if not _is_blank(values)]

    def _facts(self) -> Iterator[str]:
        for name, value in self.facts.items():
            if value is not None:
                yield f"{name.replace('_', ' ')}: {_cell(name, value)}"

    def _notes(self) -> Iterator[str]:
        """Any lines to go below the table."""
        return iter(())

    def _json_head(self) -> Mapping[str, object]:
        return {**self.facts, "total_rows": self.total_rows}

    def _text(self, is_coloured: bool = False) -> Iterator[str]:
        yield from map("# {}\n".format, self._facts())
        shown = self._shown()
        columns = [_Column(name, self.columns[name], name == shown[-1]) for name in shown]
        template = "  ".join(column.template for column in columns) + "\n"
        heading = template % tuple(shown)
        yield colour.paint(heading[:-1], colour.BOLD) + "\n" if is_coloured else heading
        if is_coloured:
            template = "  ".join(column.colour() for column in columns) + "\n"
        lines = map(template.__mod__, zip(*(column.cells for column in columns), strict=True))
        while block := "".join(islice(lines, _BLOCK)):
            yield block
        if len(self) < self.total_rows:
            yield f"# {self.total_rows - len(self)} more rows; --limit 0 shows all\n"
        yield from map("# {}\n".format, self._notes())

    def _csv(self) -> Iterator[str]:
        import csv
        import io

        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(self.columns)
        rows = zip(*map(_inert, self.columns.values()), strict=True)
        while text.tell():
            yield text.getvalue()
            text.truncate(text.seek(0))
            writer.writerows(islice(rows, _BLOCK))

    def _json(self) -> Iterator[str]:
        import json

        head = json.dumps({**self._json_head(), "rows": []})
        yield head.removesuffix("]}")
        rows = iter(self)
        separator = "\n"
        while block := list(islice(rows, _BLOCK)):
            yield separator + json.dumps(block)[1:-1]
            separator = ",\n"
        yield "\n]}\n"


class _Column(dict[Value, str]):
    """A column's cells. Numbers go right and are spelt once each, since few of them differ."""

    def __init__(self, name: str, values: Sequence[Value], is_last: bool) -> None:
        self._name, self._is_coloured = name, False
        top = values[:_MEASURED]
        is_text = bool(top) and isinstance(top[0], str)
        self.cells = values if is_text else map(self.__getitem__, values)
        longest = max((len(_cell(name, value)) for value in set(top)), default=0)
        width = max(len(name), min(longest, _WIDEST))
        self.template = f"%{width}s" if not is_text else "%s" if is_last else f"%-{width}s"

    def colour(self) -> str:
        """Makes the shares and their changes stand out, and returns the template for that."""
        self._is_coloured = self._name in _PERCENTAGES
        return "%s" if self._is_coloured else self.template

    def __missing__(self, value: Value) -> str:
        cell = _cell(self._name, value)
        if self._is_coloured and isinstance(value, float):
            cell = colour.paint(self.template % cell, colour.heat(abs(value)))
        self[value] = cell
        return cell


def _is_blank(values: Sequence[Value]) -> bool:
    return bool(values) and values[0] is None and values.count(None) == len(values)


def _cell(name: str, value: Value) -> str:
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if any(word in name for word in _PERCENTAGES):
        return f"{value:+.2f}%" if name == "change" else f"{value:.2f}%"
    return f"{value:.1f}"


def _inert(values: Sequence[Value]) -> Iterator[Value]:
    """A spreadsheet would run a name such as `=cmd` as a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value
        for value in values
    )
