"""Writes coverage as an LCOV tracefile, for genhtml and coverage services."""

from collections.abc import Iterator, Mapping

from brstack.profile.coverage import FileCoverage


def lcov_text(files: Mapping[str, FileCoverage]) -> str:
    return "".join(f"{line}\n" for path in sorted(files) for line in _record(path, files[path]))


def _record(path: str, file: FileCoverage) -> Iterator[str]:
    yield f"TN:\nSF:{path}"
    # Readers end a name at a comma.
    functions = [
        (line, name.replace(",", r"\x2c"), count)
        for (line, name), count in sorted(file.functions.items())
    ]
    yield from (f"FN:{line},{name}" for line, name, _ in functions)
    yield from (f"FNDA:{count},{name}" for _, name, count in functions)
    yield f"FNF:{len(functions)}\nFNH:{len(+file.functions)}"
    hit = 0
    for (line, index), reached in sorted(file.reached.items()):
        taken = file.taken[line, index]
        for way, count in enumerate((reached - taken, taken)):
            hit += count > 0
            yield f"BRDA:{line},{index},{way},{count if reached else '-'}"
    yield f"BRF:{2 * len(file.reached)}\nBRH:{hit}"
    yield from (f"DA:{line},{count}" for line, count in sorted(file.lines.items()))
    yield f"LF:{len(file.lines)}\nLH:{len(+file.lines)}\nend_of_record"
