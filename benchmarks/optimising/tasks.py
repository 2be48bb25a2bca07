"""CPython's workload: `tasks.py TASK FILE...` does a developer's tool's job on some sources."""

import ast
import collections
import difflib
import io
import json
import re
import sys
import textwrap
import tokenize


def compiling(text: str) -> object:
    return len(compile(text, "file", "exec").co_code)


def tokens(text: str) -> object:
    found = tokenize.generate_tokens(io.StringIO(text).readline)
    return collections.Counter(token.string for token in found).most_common(20)


def unparsing(text: str) -> object:
    return ast.unparse(ast.parse(text))


def comparing(text: str) -> object:
    lines = text.splitlines()
    return list(difflib.unified_diff(lines, [line.replace("self", "this") for line in lines]))


def indexing(text: str) -> object:
    index = collections.defaultdict(list)
    for number, line in enumerate(text.splitlines()):
        for word in re.findall(r"\w{6,}", line):
            index[word.lower()].append(number)
    return json.loads(json.dumps(index, sort_keys=True))


def wrapping(text: str) -> object:
    return [textwrap.fill(paragraph, 50) for paragraph in text.split("\n\n")]


TASKS = {job.__name__: job for job in (compiling, tokens, unparsing, comparing, indexing, wrapping)}

if __name__ == "__main__":
    for task in sys.argv[1].split(","):
        for path in sys.argv[2:]:
            with open(path, encoding="utf-8") as file:
                print(len(repr(TASKS[task](file.read()))))
