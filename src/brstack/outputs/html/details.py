"""What the Code tab shows of one annotated function: its lines, its graph and what they lack."""

from functools import lru_cache

from brstack.outputs.code_lines import Line, code_lines, legend
from brstack.outputs.html.directory import Directory, Entry, Place
from brstack.outputs.html.graph import flow_graph
from brstack.outputs.html.short_names import last_word
from brstack.outputs.listing import describe
from brstack.profile.annotation import Annotation, BranchTarget
from brstack.util.text import printable

_LISTED = 3
_LONGEST_NAME = 28


def listing(annotation: Annotation, directory: Directory) -> dict[str, object]:
    lines = code_lines(annotation, shorten=_inlined_name)
    hottest = max(annotation.blocks, key=lambda block: block.times * len(block.instructions))
    return {
        "about": describe(annotation),
        "legend": legend(lines),
        "note": _lacking(annotation),
        "hottest": f"{hottest.address:x}",
        "lines": [_cells(line, directory) for line in lines],
    }


def graph(annotation: Annotation, directory: Directory, entries: list[Entry]) -> dict[str, object]:
    """Its boxes are sized to fit names, so it is made after the `listing`, which numbers them."""

    def link(target: BranchTarget) -> tuple[str, Place]:
        number, address = place = directory.place(*target.place)
        name, brief, *_ = entry = entries[number]
        name = brief if brief and len(name) > _LONGEST_NAME else name
        return name if entry.size else f"0x{address}", place

    return flow_graph(annotation, link)._asdict()


@lru_cache(1024)
def _inlined_name(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "…" * ("::" in name) + last_word(name)


def _cells(line: Line, directory: Directory) -> list[object]:
    """Most lines end in empty fields, which are left off."""
    target = line.target and directory.place(*line.target.place)
    folded = [_cells(each, directory) for each in line.folded]
    cells: list[object] = [
        *line[:2],
        float(f"{line.percent:.2g}") or 0,
        *line[3:-2],
        target,
        folded,
    ]
    while not cells[-1]:
        cells.pop()
    return cells


def _lacking(annotation: Annotation) -> str:
    sources = [each.source for block in annotation.blocks for each in block.instructions]
    if not any(sources):
        name = printable(annotation.path.rpartition("/")[2])
        return f"No source lines: build {name} with -g, or give its debug file with --binary."
    files = {source.file: None for source in sources if source and source.line}
    for source in sources:
        if source and source.text is not None:
            files.pop(source.file, None)
    if not files:
        return ""
    more = f" and {len(files) - _LISTED} more" * (len(files) > _LISTED)
    listed = printable(", ".join(list(files)[:_LISTED]))
    return f"No source for {listed}{more}: give the folder to export html with --source."
