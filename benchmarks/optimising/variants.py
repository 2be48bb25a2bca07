"""The builds that the benchmark compares. Each file is made once, after those that it needs."""

import os
import shlex
import shutil
from pathlib import Path

from programs import Program, time_command

from pairs import BRSTACK  # isort: skip

import brstack
from brstack.outputs.optimisers.tools import BOLT_OPTIONS, RELOCATION_OPTIONS

GCC = os.environ.get("GCC", "gcc"), "-O2", "-w"
CLANG = "clang-19", "-O2", "-w"
LINES = "-gline-tables-only", "-fdebug-info-for-profiling"
PROBES = "-g", "-fpseudo-probe-for-profiling", "-funique-internal-linkage-names"
# BOLT looks for its run-time library beside the path that it was started by.
BOLT = Path(shutil.which("llvm-bolt-19") or "llvm-bolt-19").resolve()


class Variants:
    """Each public method but `make` writes the file of its name."""

    def __init__(self, program: Program) -> None:
        self._program, self._folder = program, program.folder

    def make(self, name: str) -> str:
        """Returns the file's path."""
        path = self._folder / name
        if not path.exists():
            getattr(self, name)()
            print("made", path, flush=True)
        return str(path)

    def gcc(self) -> None:
        self._program.compile([*GCC, "-g"], "gcc")

    def gcc_counting(self) -> None:
        self._program.compile([*GCC, "-fprofile-generate"], "gcc_counting")

    def gcc_pgo(self) -> None:
        self._train_instrumented("gcc_counting", "*.gcda")
        self._program.compile([*GCC, "-fprofile-use"], "gcc_pgo")

    def gcc_counts(self) -> None:
        self._count("gcc")

    def gcc_brstack(self) -> None:
        files = self.make("gcc_counts"), self._folder / "gcc.afdo"
        advice = brstack.export("gcc", *files, binary=self.make("gcc")).next_command
        self._program.compile([*GCC, *shlex.split(advice.partition("adding ")[2])], "gcc_brstack")

    def old_gcc(self) -> None:
        """What AutoFDO 0.19 can read."""
        self._program.compile(["gcc-11", "-O2", "-w", "-gdwarf-4"], "old_gcc")

    def few_samples(self) -> None:
        self._record("old_gcc", "few_samples", "-c", "300007")

    def many_samples(self) -> None:
        self._record("old_gcc", "many_samples", "-c", "30011")

    def clang(self) -> None:
        self._program.compile([*CLANG, *LINES, "-Wl,--emit-relocs"], "clang")

    def clang_counting(self) -> None:
        self._program.compile([*CLANG, f"-fprofile-generate={self._folder}"], "clang_counting")

    def clang_pgo(self) -> None:
        self._train_instrumented("clang_counting", "*.profraw")
        self._run("llvm-profdata-19", "merge", *self._folder.glob("*.profraw"), "-o", "profdata")
        self._program.compile([*CLANG, f"-fprofile-use={self._folder}/profdata"], "clang_pgo")

    def probed(self) -> None:
        self._program.compile([*CLANG, *PROBES], "probed")

    def probed_counts(self) -> None:
        self._count("probed")

    def probed_stacks(self) -> None:
        self._record("probed", "probed_stacks", "-g", "-c", "10007")

    def clang_brstack(self) -> None:
        counts = self._export("llvm", "probed", "probed_counts")
        self._use_in_clang(f"--unsymbolized-profile={counts}", "clang_brstack")

    def clang_contexts(self) -> None:
        samples = self._export("llvm-contexts", "probed", "probed_stacks")
        self._use_in_clang(f"--perfscript={samples}", "clang_contexts")

    def bolt_counting(self) -> None:
        counts = f"-instrumentation-file={self._folder}/bolt.fdata"
        options = "-instrument", counts, "-instrumentation-file-append-pid"
        self._run(BOLT, self.make("clang"), *options, "-o", "bolt_counting")

    def bolt_instrumented(self) -> None:
        self._train_instrumented("bolt_counting", "bolt.fdata*")
        parts = self._folder.glob("bolt.fdata*")
        self._run(BOLT.with_name("merge-fdata"), *parts, "-o", "merged.fdata")
        options = "-data=merged.fdata", *BOLT_OPTIONS, *RELOCATION_OPTIONS
        self._run(BOLT, "clang", *options, "-o", "bolt_instrumented")

    def bolt_brstack(self) -> None:
        binary, choices = self.make("clang"), ("--bolt", BOLT, "-o", "bolt_brstack")
        self._run(BRSTACK, "optimize", *choices, binary, "--", "sh", "train", binary)

    def _train_instrumented(self, name: str, counters: str) -> None:
        binary = self.make(name)
        for earlier in self._folder.rglob(counters):
            earlier.unlink()
        self._run("sh", "train", binary)

    def _count(self, name: str) -> None:
        self._run(BRSTACK, "count", "-o", f"{name}_counts", "--", "sh", "train", self.make(name))

    def _record(self, name: str, output: str, *options: str) -> None:
        self._run(BRSTACK, "record", *options, "-o", output, "--", "sh", "train", self.make(name))

    def _export(self, form: str, binary: str, recording: str) -> Path:
        output = self._folder / f"{binary}.{form}"
        files = "--binary", self.make(binary), "-i", self.make(recording), "-o", output
        self._run(BRSTACK, "export", form, *files)
        return output

    def _use_in_clang(self, source: str, name: str) -> None:
        profile = self._folder / f"{name}.prof"
        self._run("llvm-profgen-19", "--binary=probed", source, f"--output={profile}")
        self._program.compile([*CLANG, *PROBES, f"-fprofile-sample-use={profile}"], name)

    def _run(self, *command: str | Path) -> None:
        time_command(command, self._folder)
