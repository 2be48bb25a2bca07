"""Writes folded stacks: the text that flame graph tools read."""

import re
from collections.abc import Iterator

from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.stacks import CUT_NAME
from brstack.util.numbering import Numbering
from brstack.util.rows import Rows

# Readers take a number at the end of the last name for a second count, and `# ` for a comment.
_MISLEADING_SPACE = re.compile(r"\s(?=[\d.]*$)|^\s|(?<=^#)\s")


def folded_lines(functions: FunctionProfile) -> Iterator[bytes]:
    """For each stack: the command and the functions, outermost first, and then its weight."""
    stacks = functions.stacks
    assert stacks is not None
    found = functions.frame_functions
    different = list({each: None for each in found if each})
    names = dict(zip(different, functions.names(different), strict=True))
    for function in different:
        if not function.symbol:
            names[function] = _unnamed(functions, function)
    labels: Numbering[str] = Numbering()
    numbers = [
        labels(names[function] if function else CUT_NAME if frame is None else str(frame))
        for frame, function in zip(stacks.frames, found, strict=True)
    ]
    texts = [_MISLEADING_SPACE.sub("_", name.replace(";", ":") or "_") for name in labels.values]
    tree = stacks.tree.relabelled(Rows.of(numbers))
    for text, _, weight, _ in tree.stacks([f"{text};".encode() for text in texts], False):
        yield b"%b %d\n" % (text[:-1], weight)


def _unnamed(functions: FunctionProfile, function: Function) -> str:
    binary = functions.symbolizer.dso(function.binary).strip("[]")
    return f"[{binary} {functions.name(function)}]" if function.end else f"[{binary}]"
