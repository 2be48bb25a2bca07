"""Builds the page from its template. A recording's text reaches it only escaped, or as JSON."""

import base64
import hashlib
from collections.abc import Callable
from importlib import resources

import jinja2

from brstack.outputs.code_lines import FIGURES, Line, percentage
from brstack.outputs.html import details, tables
from brstack.outputs.html.directory import Directory, Entry
from brstack.outputs.html.graph import Edge, Node
from brstack.profile.annotation import Annotation
from brstack.profile.costs import Costs
from brstack.profile.flames import flames_of
from brstack.profile.functions import Function, FunctionProfile
from brstack.util.numbering import Numbering
from brstack.util.text import printable

_SCRIPTS = (
    "dom.js",
    "links.js",
    "table.js",
    "flames.js",
    "graph.js",
    "listing.js",
    "code.js",
    "main.js",
)


def page(
    title: str,
    facts: list[tuple[str, str]],
    functions: FunctionProfile,
    costs: Costs,
    annotations: dict[Function, Annotation],
    obstacle: Callable[[Function], str],
    notes: list[str],
) -> bytes:
    """`obstacle` says why a function cannot be annotated, and is empty if it can."""
    directory = Directory(functions)
    # The annotated functions come first, so a function's number also says whether it is one.
    annotated = list(map(directory.number, annotations))
    data: dict[str, object] = {
        "functions": tables.function_table(directory, costs)._asdict(),
        "branches": tables.branch_table(directory)._asdict(),
        "binaries": tables.binary_table(costs)._asdict(),
        "calls": tables.call_sites(directory),
        "flames": _flames(directory),
        "annotated": len(annotated),
    }
    listings = [details.listing(annotation, directory) for annotation in annotations.values()]
    obstacles: Numbering[str] = Numbering()
    entries = directory.entries(lambda function: obstacles(obstacle(function)))
    for listing, annotation in zip(listings, annotations.values(), strict=True):
        listing["graph"] = details.graph(annotation, directory, entries)
    data |= {
        "directory": entries,
        "binary_names": directory.binaries(),
        "obstacles": list(map(printable, obstacles.values)),
        "fields": {
            kind.__name__.lower(): kind._fields for kind in (Entry, tables.Column, Line, Node, Edge)
        },
        "figures": list(FIGURES.items()),
    }
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    text = environment.from_string(_read("page.html")).render(
        title=printable(title),
        facts=facts,
        notes=[printable(note[0].upper() + note[1:]) for note in notes],
        data=data,
        basis=costs.basis,
        cut=costs.cut and percentage(costs.cut / costs.total),
        details=listings,
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )
    return text.encode(errors="replace")


def _flames(directory: Directory) -> dict[str, object] | None:
    flames, stacks = flames_of(directory.functions), directory.functions.stacks
    if not flames or not stacks:
        return None
    pairs = zip(flames.functions, flames.labels, strict=True)
    labels = [directory.number(function) if function else label.name for function, label in pairs]
    # The weights of other samples are their periods, which would read as exact counts.
    unit = "instructions" if stacks.event is None else "nanoseconds" if stacks.is_time else ""
    return {"basis": flames.basis, "unit": unit, "labels": labels, "frames": flames.frames}


def _read(name: str) -> str:
    return resources.files("brstack.outputs.html").joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
