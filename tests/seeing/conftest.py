import os
import shutil
from pathlib import Path

import pytest
from support.browser import Page, chromium
from support.synthetic import BASE, addresses, compile_program, mapping, stack, write_recording
from support.tools import brstack, run, tool


@pytest.fixture(autouse=True)
def few_variables(monkeypatch):
    """libc's start-up reads every variable. With many, it is hotter than these small programs."""
    for name in list(os.environ):
        if not name.endswith(("PATH", "HOME", "DIR")) and not name.startswith(("BRSTACK", "CI")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def trips(tmp_path_factory):
    """A folder with trips.c, the PIE `trips` and its trace, which is the default recording."""
    folder = tmp_path_factory.mktemp("trips")
    shutil.copy(Path(__file__).with_name("trips.c"), folder)
    run(tool("gcc"), "-O1", "-g", "-pie", "-fPIE", "trips.c", "-o", "trips", cwd=folder)
    brstack("trace", "--engine=software", "-o", "perf.data", "--", "./trips", cwd=folder, env={})
    return folder


LOOP = """
    .globl main
    .type main, @function
main:   nop
top:    dec %edi
back:   jnz top
leave:  ret
after:  .fill 20, 1, 0x90
last:   ret
    .size main, . - main
    .section .note.GNU-stack, "", @progbits
"""


@pytest.fixture
def loop(tmp_path):
    """Writes a recording of stacks of labels."""
    program = compile_program(tmp_path, LOOP, suffix=".s")
    at = {name: BASE + address for name, address in addresses(program).items()}

    def write(*stacks):
        batches = (stack(*((at[a], at[b], *rest) for a, b, *rest in each)) for each in stacks)
        return write_recording(tmp_path / "perf.data", mapping(program), *batches)

    return write


@pytest.fixture(scope="session")
def driver():
    with chromium() as started:
        yield started


@pytest.fixture
def page(driver):
    yield Page(driver)
    # An exception in a script, or anything that the policy blocks, is logged.
    assert driver.get_log("browser") == []
