"""Builds the programs that the tests record, each once."""

import functools
import os
import re
import tempfile
from pathlib import Path

from support.tools import run, tool

HAZARDS = sorted((Path(__file__).parents[1] / "programs").iterdir())
HELPERS = Path(__file__).parents[1] / "software" / "helpers"
# How often the tests that could fail by chance are run.
REPEATS = int(os.environ.get("BRSTACK_REPEATS", "1"))

_folder = tempfile.TemporaryDirectory(prefix="brstack-programs-")


@functools.cache
def build(source, *flags):
    """A `// flags:` line in the source adds to the compiler's options."""
    source = HELPERS / source
    own = re.findall(r"^// flags: (.*)", source.read_text(), re.MULTILINE)
    compiler = tool("g++" if source.suffix == ".cpp" else "cc")
    program = Path(tempfile.mkdtemp(dir=_folder.name)) / source.stem
    run(compiler, "-O2", "-pthread", source, "-o", program, *" ".join(own).split(), *flags)
    return program


def hazard(name):
    return build(next(source for source in HAZARDS if source.stem == name))
