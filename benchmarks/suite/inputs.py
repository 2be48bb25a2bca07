"""Five programs at three sizes, and what is recorded of them. Each file is made once, and kept."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pairs import BRSTACK
from workloads import PROGRAMS

SUBJECTS = ("loop", "threads", "recursion", "clang", "node")
SIZES = ("small", "large", "tenfold")

# A recording's bytes. The larger two sample the same long run, at different periods.
_RECORDED = dict(zip(SIZES, (50_000, 200_000_000, 2_000_000_000), strict=True))
_SAMPLE_BYTES = 816
_MEMBERS = dict(zip(SIZES, (10, 100, 1000), strict=True))
# The work of each run. Only the loop has one of two billion taken branches.
_BRANCHES = {"small": 10**4, "large": 3 * 10**7, "tenfold": 3 * 10**8, "sampled": 3 * 10**8}
_BRANCHES["longest"] = 27 * 10**8
_NODE_SCALES = {"small": 0, "large": 0.01, "tenfold": 0.1, "sampled": 0.1}
_CLANG_WORK = {
    "small": ["-DLEVEL=0", "-fsyntax-only"],
    "large": ["-DLEVEL=1", "-fsyntax-only"],
    "tenfold": ["-DLEVEL=2", "-fsyntax-only"],
    "sampled": ["-DLEVEL=2", "-O2", "-c", "-o", "/dev/null"],
}
# LLDB prints some hundred thousand instructions a second, so it gets only the start.
_LLDB_BYTES = 300_000


def output_of(*command: object, cwd: Path | None = None) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    if done.returncode:
        raise SystemExit(f"{command} gave {done.returncode}: {done.stderr[-2000:]}")
    return done.stdout


def files_in(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path]


class Inputs:
    """One subject's files at one size."""

    def __init__(self, folder: Path, subject: str, size: str) -> None:
        self.folder, self.subject, self.size = folder, subject, size

    def at(self, size: str) -> "Inputs":
        return Inputs(self.folder, self.subject, size)

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        """`make` writes under another name, so that an interruption leaves no half-made input."""
        path = self.folder / name
        if not path.exists():
            draft = self.folder / "draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft / name)
            (draft / name).rename(path)
        return path

    def _own(self, suffix: str, make: Callable[[Path], object]) -> Path:
        return self.kept(f"{self.subject}-{self.size}.{suffix}", make)

    def _printed(self, suffix: str, command: Callable[[], list[object]]) -> str:
        return self._own(suffix, lambda path: path.write_text(output_of(*command()))).read_text()

    @cached_property
    def command(self) -> list[str]:
        if self.subject == "clang":
            return [_found("clang++-19"), *_CLANG_WORK[self.size], str(PROGRAMS / "mix.cpp")]
        if self.subject == "node":
            # The two options have it write a map of its generated code, and no log.
            mapped = "--perf-basic-prof", "--no-logfile-per-isolate", "--logfile=/dev/null"
            return [_found("node"), *mapped, str(PROGRAMS / "mix.js"), str(_NODE_SCALES[self.size])]
        build = "gcc", "-O2", "-g", "-pthread", "-Wl,-q", PROGRAMS / "shapes.c", "-o"
        program = self.kept("shapes", lambda path: output_of(*build, path))
        return [str(program), self.subject, str(_BRANCHES[self.size])]

    @cached_property
    def recording(self) -> Path:
        def make(path: Path) -> None:
            run = self if self.size == "small" else self.at("sampled")
            period = run._branches * _SAMPLE_BYTES // _RECORDED[self.size] | 1
            options = "--engine=software", "-c", period, "-o", path
            output_of(BRSTACK, "record", *options, "--", *run.command)

        return self._own("data", make)

    @property
    def _branches(self) -> int:
        summary = self._printed("json", lambda: [BRSTACK, "info", "--format=json", self.trace])
        return json.loads(summary)["branches"]

    @cached_property
    def text(self) -> Path:
        """perf's text, of the first part of the recording."""

        def make(path: Path) -> None:
            fields = "-F", "pid,ip,brstack", "--show-mmap-events", "--time", "0%-40%"
            with path.open("wb") as file:
                subprocess.run([BRSTACK, "script", *fields, "-i", self.recording], stdout=file)

        return self._own("txt", make)

    @cached_property
    def fleet(self) -> Path:
        maker, source = Path(__file__).with_name("fleet.py"), self.at("large")
        return self._own(
            "fleet",
            lambda path: output_of(
                sys.executable, maker, source.recording, path, _MEMBERS[self.size]
            ),
        )

    @cached_property
    def binary(self) -> str:
        """The file to optimise."""
        if self.subject != "clang":
            return self.command[0]
        libraries = output_of("ldd", self.command[0]).split()
        return os.path.realpath(next(w for w in libraries if "/libLLVM" in w))

    @cached_property
    def trace(self) -> Path:
        start = BRSTACK, "trace", "--engine=software", "-o"
        return self._own("trace", lambda path: output_of(*start, path, "--", *self.command))

    @cached_property
    def instructions(self) -> dict[int, int]:
        """The number of each traced thread's."""
        table = self._printed(
            "trace.counts", lambda: [BRSTACK, "insns", "--count", "--all", "-i", self.trace]
        )
        return {int(line.split()[0]): int(line.split()[1]) for line in table.splitlines()}

    @property
    def busiest_thread(self) -> int:
        return max(self.instructions, key=self.instructions.__getitem__)

    @cached_property
    def bundle(self) -> Path:
        """The busiest thread as Intel PT, up to where it first overwrites its own code."""

        def make(path: Path) -> None:
            source = "--tid", self.busiest_thread, "-i", self.trace
            output_of(BRSTACK, "export", "intel-pt", *source, "-o", path)
            # The later parts are processes of their own, which the peers would not decode.
            description = json.loads((path / "trace.json").read_text())
            del description["processes"][1:]
            (path / "trace.json").write_text(json.dumps(description))

        return self._own("pt", make)

    @cached_property
    def short_bundle(self) -> Path:
        def make(path: Path) -> None:
            shutil.copytree(self.bundle, path, copy_function=os.link)
            packets = packets_in(path)
            with packets.open("rb") as file:
                start = file.read(_LLDB_BYTES)
            packets.unlink()
            whole = start.rindex(b"\x02\x82" * 8) if len(start) == _LLDB_BYTES else None
            packets.write_bytes(start[:whole])

        return self._own("short-pt", make)


def packets_in(bundle: Path) -> Path:
    description = json.loads((bundle / "trace.json").read_text())
    return bundle / description["processes"][0]["threads"][0]["iptTrace"]


def _found(program: str) -> str:
    path = shutil.which(program)
    if not path:
        raise SystemExit(f"{program} is not installed")
    return os.path.realpath(path) if program == "node" else path
