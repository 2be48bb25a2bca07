"""What `annotate` gives, and its forms as text and JSON."""

from collections.abc import Iterator
from typing import TextIO

from brstack.outputs import colour
from brstack.outputs.code_lines import FIGURES, Line, code_lines, legend, percentage
from brstack.profile.annotation import Annotation
from brstack.util.text import printable

_STYLES = {"source": colour.CYAN, "target": colour.MAGENTA, "fold": colour.DIM}


class Listing(Annotation):
    """An annotated function. Its `blocks` are in the order of their addresses."""

    def __str__(self) -> str:
        return "".join(self._text(False, False))

    def write(self, file: TextIO, format: str = "text", *, everything: bool = False) -> None:
        """As text, long stretches that were not seen to run are folded, unless `everything`."""
        if format == "json":
            import json

            file.write(json.dumps(_plain(self)) + "\n")
        else:
            file.writelines(self._text(everything, colour.wants_colour(file)))

    def _text(self, everything: bool, is_coloured: bool) -> Iterator[str]:
        paint = colour.paint if is_coloured else colour.leave_plain
        lines = code_lines(self, everything)
        yield f"# {paint(self.name, colour.BOLD)} in {printable(self.path)}\n"
        yield f"# {describe(self)}\n"
        if wholes := legend(lines):
            yield f"# {wholes}\n"
        widths = {
            field: max(longest, len(heading))
            for field, heading in FIGURES.items()
            if (longest := max(len(getattr(line, field)) for line in lines))
        }
        heading = "  ".join(FIGURES[field].rjust(width) for field, width in widths.items())
        yield paint(heading, colour.BOLD) + "\n"
        for line in lines:
            style = _style(line)
            figures = "  ".join(getattr(line, name).rjust(width) for name, width in widths.items())
            yield f"{paint(figures, style)} {line.arrows} {paint(_with_target(line), style)}\n"


def describe(annotation: Annotation) -> str:
    figures = {
        "share of branches": percentage(annotation.share),
        "calls": annotation.calls and f"{annotation.calls:,}",
        "instructions": f"{annotation.executed:,}",
        "impossible ranges left out": annotation.ignored and f"{annotation.ignored:,}",
    }
    return "; ".join(f"{name}: {value}" for name, value in figures.items() if value)


def _with_target(line: Line) -> str:
    if line.target and line.kind == "target":
        return line.text + line.target.name
    is_named = line.target and not line.target.name.startswith("0x")
    return f"{line.text} <{line.target.name}>" if line.target and is_named else line.text


def _style(line: Line) -> str:
    return _STYLES.get(line.kind) or (colour.heat(line.percent) if line.percent else colour.DIM)


def _plain(value: object) -> object:
    """json would write a named tuple as a list."""
    if hasattr(value, "_asdict"):
        return {name: _plain(each) for name, each in value._asdict().items() if name != "place"}
    return list(map(_plain, value)) if isinstance(value, list) else value
