"""Builds the page from its template. A recording's text reaches it only escaped, or as JSON."""

import base64
import hashlib
from importlib import resources

import jinja2

from brstack.outputs.code_lines import FIGURES, Line, code_lines
from brstack.outputs.html.graph import Edge, Node, flow_graph
from brstack.outputs.html.tables import binary_table, branch_table, function_table
from brstack.outputs.listing import describe
from brstack.profile.annotation import Annotation
from brstack.profile.flames import Flames, label_of
from brstack.profile.functions import Function, FunctionProfile
from brstack.util.text import printable

_SCRIPTS = ("dom.js", "table.js", "flames.js", "graph.js", "code.js", "main.js")


def page(
    title: str,
    facts: list[tuple[str, str]],
    functions: FunctionProfile,
    annotations: dict[Function, Annotation],
    flames: Flames | None,
    notes: list[str],
) -> bytes:
    pages = {function: number for number, function in enumerate(annotations)}
    labelled = {label_of(functions, function): pages[function] for function in reversed(pages)}
    data = {
        "functions": function_table(functions, pages)._asdict(),
        "branches": branch_table(functions, pages)._asdict(),
        "binaries": binary_table(functions)._asdict(),
        "flames": flames and flames._asdict() | {"pages": list(map(labelled.get, flames.labels))},
        "fields": {"line": Line._fields, "node": Node._fields, "edge": Edge._fields},
        "figures": list(FIGURES.items()),
    }
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    text = environment.from_string(_read("page.html")).render(
        title=printable(title),
        facts=facts,
        notes=map(printable, notes),
        data=data,
        annotations=annotations.values(),
        details=map(_details, annotations.values()),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )
    return text.encode()


def _details(annotation: Annotation) -> dict[str, object]:
    return {
        "about": f"{printable(annotation.path.rpartition('/')[2])}; {describe(annotation)}",
        "lines": [
            line._replace(percent=float(f"{line.percent:.2g}")) for line in code_lines(annotation)
        ],
        "graph": flow_graph(annotation)._asdict(),
    }


def _read(name: str) -> str:
    return resources.files("brstack.outputs.html").joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
