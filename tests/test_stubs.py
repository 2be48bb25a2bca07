"""mypy reads stubs/ in place of the .pxd files, so the two must say the same."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE, STUBS = ROOT / "src/brstack", ROOT / "stubs/cython/cimports/brstack"
MODULES = [path for path in sorted(STUBS.rglob("*.pyi")) if path.stem != "__init__"]


def differences(stub, pxd):
    """What the stub declares and the .pxd does not. mypy finds the opposite, where it matters."""
    pxd = re.sub(r'(?s)""".*?"""|#[^\n]*|"\w+"', "", pxd)
    for node in ast.parse(stub).body:
        if isinstance(node, ast.FunctionDef) and not re.search(rf"cimport.* {node.name}\b", pxd):
            found = re.search(rf"\b{node.name} *\(([^)]*)\)", pxd)
            names = re.findall(r"(\w+)\s*(?:,|$)", found[1].strip()) if found else None
            if names != [argument.arg for argument in node.args.args]:
                yield node.name
        elif isinstance(node, ast.ClassDef):
            found = re.search(rf"\b(?:struct|class) {node.name}\b.*((?:\n(?: .*)?)*)", pxd)
            fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
            known = re.findall(r"\w+", found[1]) if found else []
            yield from (f"{node.name}.{field}" for field in fields if field not in known)
        elif isinstance(node, ast.AnnAssign) and node.target.id not in re.findall(r"\w+", pxd):
            yield node.target.id


@pytest.mark.parametrize("stub", MODULES, ids=lambda path: str(path.relative_to(STUBS)))
def test_a_stub_declares_only_what_its_pxd_does(stub):
    pxd = (SOURCE / stub.relative_to(STUBS)).with_suffix(".pxd")
    assert list(differences(stub.read_text(), pxd.read_text())) == []


def test_a_renamed_field_parameter_or_constant_is_found():
    pxd = "cdef enum:\n    ONE\ncdef struct Pair:\n    int left\n\ncdef int add(int a, int *b)"
    stub = "ONE: int\nclass Pair:\n    left: int\ndef add(a, b): ..."
    assert list(differences(stub, pxd)) == []
    stale = stub.replace("ONE", "TWO").replace("left", "right").replace("a, b", "a")
    assert list(differences(stale, pxd)) == ["TWO", "Pair.right", "add"]
