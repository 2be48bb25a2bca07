# cython: boundscheck=False
"""How often pieces of code ran, given the counts of the ranges that cover them."""

import cython
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.libc.stdint import uint64_t

from brstack.util.rows import Rows


def highest_counts(ranges: Rows, spans: Rows, groups: Rows, size: uint64_t) -> Rows:
    """For each group of spans, the count of its most executed instruction.

    A range includes its `end`, and a span does not. `groups` has a number below `size` for each.
    """
    steps = _steps(ranges)
    step: cython.pointer[uint64_t] = bytearray_words(steps.data)
    total: cython.Py_ssize_t = len(steps)
    table = Rows.join(spans["start", "end"], group=groups)
    span: cython.pointer[uint64_t] = bytearray_words(table.data)
    result = Rows(("count",), bytearray(8 * size))
    highest: cython.pointer[uint64_t] = bytearray_words(result.data)
    row: cython.Py_ssize_t
    for row in range(0, 3 * len(table), 3):
        group: uint64_t = span[row + 2]
        if group >= size:
            raise IndexError(group)
        at: cython.Py_ssize_t = 0
        width: cython.Py_ssize_t = total
        while width > 1:
            half: cython.Py_ssize_t = width >> 1
            at += half if step[2 * (at + half)] <= span[row] else 0
            width -= half
        while at < total and step[2 * at] < span[row + 1]:
            highest[group] = max(highest[group], step[2 * at + 1])
            at += 1
    return result


def statement_counts(ranges: Rows, spans: Rows, marks: Rows, groups: Rows, size: int) -> Rows:
    """As `highest_counts`, but `groups` goes on to number the marks of where statements begin.

    The most executed instruction overstates a line if the compiler has moved it out of a branch,
    and many statements have no instruction of their own. So a count is held between that of its
    highest mark and the sum of its marks, which may be copies of one statement.
    """
    result = highest_counts(ranges, spans, groups.head(len(spans)), size)
    marked = Rows(("group",), groups.data[8 * len(spans) :])
    marks, _ = Rows.join(marks["start", "end"], marked).distinct()
    each = highest_counts(ranges, marks, Rows.of(range(len(marks))), len(marks))
    least = highest_counts(ranges, marks, marks["group"], size)
    sums = Rows.join(marks["group"], each).summing("count")
    counts: cython.pointer[uint64_t] = bytearray_words(result.data)
    lowest: cython.pointer[uint64_t] = bytearray_words(least.data)
    total: cython.pointer[uint64_t] = bytearray_words(sums.data)
    at: cython.Py_ssize_t
    for at in range(0, 2 * len(sums), 2):
        group: uint64_t = total[at]
        counts[group] = max(lowest[group], min(counts[group], total[at + 1]))
    return result


def _steps(ranges: Rows) -> Rows:
    """Each address at which the count changes, in order, with the count from there on."""
    falls = ranges["end", "count"]
    cells: cython.pointer[uint64_t] = bytearray_words(falls.data)
    at: cython.Py_ssize_t
    for at in range(0, 2 * len(falls), 2):
        cells[at], cells[at + 1] = cells[at] + 1, 0 - cells[at + 1]
    steps = (ranges["start", "count"] + falls.named("start", "count")).summing("count")
    steps = steps.sorted("start")
    cells = bytearray_words(steps.data)
    for at in range(3, 2 * len(steps), 2):
        cells[at] += cells[at - 2]
    return steps
