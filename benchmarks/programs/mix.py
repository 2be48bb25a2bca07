"""Parses, walks, prints and compares part of the standard library."""

import argparse
import ast
import difflib
import inspect
import json
import re
import sys
from collections import Counter

total = 0
for _ in range(round(12 * float(sys.argv[1]))):
    for module in argparse, ast, difflib, inspect:
        source = inspect.getsource(module)
        tree = ast.parse(source)
        printed = ast.unparse(tree)
        kinds = Counter(type(node).__name__ for node in ast.walk(tree))
        words = sorted(re.findall(r"\w+", source))
        changes = list(difflib.unified_diff(source.splitlines(), printed.splitlines()))
        total += len(json.loads(json.dumps([kinds, words, changes], indent=1)))
        total += len(compile(tree, "source", "exec").co_code)
print(total)
