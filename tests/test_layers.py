"""What the source may import and call."""

import re
from pathlib import Path

import brstack

ORDER = (
    "model util arch symbols unwinding stream formats engines keeping execution profile outputs "
    "api cli"
)


def test_no_package_imports_a_later_one():
    root, order = Path(brstack.__file__).parent, ORDER.split()
    packages = sorted(path.parent.name for path in root.glob("*/__init__.py"))
    assert packages == sorted(order)
    imports = re.compile(r"^\s*(?:from|import) (?:cython\.cimports\.)?brstack\.(\w+)", re.MULTILINE)
    upward = [
        f"{path.relative_to(root)} imports {other}"
        for rank, package in enumerate(order)
        for path in (root / package).rglob("*.p[yx]*")
        if path.suffix != ".pyc"
        for other in imports.findall(path.read_text())
        if other in order[rank + 1 :]
    ]
    assert upward == []


def test_only_the_back_end_names_a_register_or_an_instruction():
    engine = Path(brstack.__file__).parent / "engines" / "software"
    names = re.compile(
        r"\b(?:[re][a-d]x|[re][sd]i|[re][sb]p|rip|r\d+|orig_rax|eflags|[fg]s_base|GS|TSC|rdtsc"
        r"|popf|int3|ud2|iced_x86)\b|x86_64[. ]"
    )
    sources = [path for path in engine.rglob("*.py") if path.parent.name != "x86_64"]
    naming = {path.name for path in sources if names.search(path.read_text())}
    assert naming == {"__init__.py", "backend.py"}  # which choose the back end


def test_nothing_needs_the_calls_that_condas_python_lacks():
    lacking = re.compile(r"\b(?:os|signal)\.(?:memfd_create|pidfd_\w+)")
    sources = Path(brstack.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if lacking.search(path.read_text())] == []
