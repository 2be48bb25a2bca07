"""Repeats a millisecond or two of real work, and prints the time at which each unit began."""

import argparse
import ast
import bz2
import inspect
import lzma
import sqlite3
import sys
import time
import zlib

text = inspect.getsource(argparse).encode()
database = sqlite3.connect(":memory:")
database.execute("CREATE TABLE words(word TEXT)")
database.executemany("INSERT INTO words VALUES (?)", zip(text.decode().split()[:2500]))
source = inspect.getsource(argparse.HelpFormatter._format_usage).strip()
WORK = {
    "zlib": lambda: zlib.compress(text[:50_000]),
    "lzma": lambda: lzma.compress(text[:12_000], preset=0),
    "bz2": lambda: bz2.compress(text[:12_000], 1),
    "sqlite": lambda: database.execute(
        "SELECT upper(word), count(*) FROM words GROUP BY 1 ORDER BY 2 DESC LIMIT 5"
    ).fetchall(),
    "python": lambda: ast.unparse(ast.parse(source)),
}

work, end = WORK[sys.argv[1]], time.monotonic() + float(sys.argv[2])
marks = []
while (now := time.monotonic()) < end:
    marks.append(now)
    work()
print(*marks, sep="\n")
