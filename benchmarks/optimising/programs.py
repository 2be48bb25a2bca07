"""The benchmark's programs: how each is compiled, trained and timed."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import workloads
from tasks import TASKS

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
from pairs import time_command  # noqa: E402

# BOLT 19 cannot rewrite a computed goto in position-independent code.
FIXED_ADDRESS = "-fno-pie", "-no-pie"


class Program:
    """Works in one folder. There, `sh train BINARY` trains, and `sh timed BINARY` is timed."""

    def __init__(self, folder: Path, source: Path) -> None:
        self.folder, self.source = folder, source

    def write_inputs(self) -> None:
        raise NotImplementedError

    def compile(self, compiler: Sequence[str], output: str) -> None:
        # GCC names its counters' files after the output, so that is always the same.
        time_command([*compiler, *self._arguments(), "-lm", "-o", "built"], self.folder)
        (self.folder / "built").rename(self.folder / output)

    def _arguments(self) -> list[str | Path]:
        raise NotImplementedError

    def _write_scripts(self, train: str, timed: str) -> None:
        for name, text in ("train", train), ("timed", timed):
            (self.folder / f"{name}.input").write_text(text)
            (self.folder / name).write_text(f'exec "$1" {name}.input\n')


class Sqlite(Program):
    def write_inputs(self) -> None:
        self._write_scripts(workloads.sql(1, 200_000), workloads.sql(2, 12_000))

    def _arguments(self) -> list[str | Path]:
        return [HERE / "run_sql.c", self.source / "sqlite3.c", f"-I{self.source}"]


class Lua(Program):
    def write_inputs(self) -> None:
        self._write_scripts(workloads.lua(1, 10_000), workloads.lua(2, 500))

    def _arguments(self) -> list[str | Path]:
        others = "luac.c", "onelua.c", "ltests.c"
        files = sorted(path for path in self.source.glob("*.c") if path.name not in others)
        return ["-DLUA_USE_POSIX", *FIXED_ADDRESS, *files]


class CPython(Program):
    """Trains in 60 processes on modules of its library, and is timed on other modules."""

    def write_inputs(self) -> None:
        library, tasks = self.source / "Lib", HERE / "tasks.py"
        files = [
            path for path in sorted(library.glob("*.py")) if 8000 < path.stat().st_size < 30000
        ]
        setting = f"PYTHONHOME={self.source} PYTHONPATH={library} PYTHONPYCACHEPREFIX=cache"
        start = f"set -e\nunset PYTHONDONTWRITEBYTECODE\nexport PYTHONHASHSEED=0 {setting}\n"
        jobs = [(task, files[first:30:10]) for first in range(10) for task in TASKS]
        lines = [f'"$1" -S {tasks} {task} {shlex.join(map(str, some))}\n' for task, some in jobs]
        (self.folder / "train").write_text(start + "".join(lines))
        others = shlex.join(map(str, files[30:32]))
        (self.folder / "timed").write_text(
            f'{start}exec "$1" -S {tasks} {",".join(TASKS)} {others}'
        )

    def compile(self, compiler: Sequence[str], output: str) -> None:
        """A build that was interrupted goes on from its objects."""
        objects = self.folder / "objects"
        objects.mkdir(exist_ok=True)
        if not (objects / "Makefile").exists():
            time_command([self.source / "configure", "--disable-test-modules"], objects)
        command = shlex.join([*compiler, *FIXED_ADDRESS])
        stamp = objects / "command"
        if not stamp.exists() or stamp.read_text() != command:
            for stale in objects.rglob("*.o"):
                stale.unlink()
            stamp.write_text(command)
        jobs = os.environ.get("JOBS", "1")
        make = "make", "-s", f"-j{jobs}", "python", f"CC={command}", "OPT=-DNDEBUG -fwrapv"
        subprocess.run(make, cwd=objects, check=True)
        shutil.move(objects / "python", self.folder / output)
        stamp.unlink()


PROGRAMS = {"lua": Lua, "sqlite": Sqlite, "cpython": CPython}
