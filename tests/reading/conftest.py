import platform

import pytest
from support.synthetic import compile_program
from support.tools import brstack

SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
static int order(const void *a, const void *b) { return *(int *)a - *(int *)b; }
int main(void) {
    int numbers[500], child = fork();
    for (int i = 0; i < 500; i++) numbers[i] = i * 7919 % 1000;
    qsort(numbers, 500, sizeof(int), order);
    if (child) wait(0);
    return 0;
}
"""


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A program that forks and calls into libc, and a recording of it."""
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 host")
    folder = tmp_path_factory.mktemp("recorded")
    program = compile_program(folder, SOURCE, "-O1", "-g", "-Wl,--emit-relocs")
    brstack("record", "-c", "53", "-o", folder / "perf.data", "--", program)
    return program, folder / "perf.data"


@pytest.fixture
def saved(tmp_path):
    def save(data, name="input"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save
