"""Compiles every module whose first line is a Cython directive, and the plug-in for QEMU."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Cython's own support code, which is otherwise over half of every module, is compiled once.
RUNTIME = "brstack._cython"
FLAGS = ["-O2", "-g0"]
JOBS = len(os.sched_getaffinity(0))


class BuildExtensions(build_ext):
    def run(self) -> None:
        # As an option of setup(), this would be lost in an editable install.
        self.parallel = JOBS
        # pip builds in a temporary folder, so the next `make` would compile everything again.
        if self.inplace:
            self.build_lib = "build/inplace"
        super().run()

    def build_extensions(self) -> None:
        # pyenv's and conda's Pythons would make each module search their own folder, anywhere.
        linker = [word for word in self.compiler.linker_so if not word.startswith("-Wl,-rpath,")]
        self.compiler.set_executable("linker_so", linker)
        super().build_extensions()


def is_compiled(path: Path) -> bool:
    # This is the target's platform, where _PYTHON_HOST_PLATFORM asks for cross-compilation.
    if path.parent.name == "x86_64" and not sysconfig.get_platform().endswith("x86_64"):
        return False  # the software engine's back end
    return path.read_text(encoding="utf-8").startswith("# cython:")


def cython_modules() -> list[Extension]:
    # The largest start first, so that no core is left idle at the end.
    sources = sorted(filter(is_compiled, Path("src").rglob("*.py")), key=os.path.getsize)[::-1]
    modules = [Extension(RUNTIME, ["src/brstack/_cython.c"], extra_compile_args=FLAGS)]
    for path in sources:
        name = ".".join(path.relative_to("src").with_suffix("").parts)
        modules.append(Extension(name, [str(path)], extra_compile_args=FLAGS))
    return cythonize(
        modules,
        nthreads=JOBS,
        build_dir="build/cython",
        include_path=["src"],
        shared_utility_qualified_name=RUNTIME,
        compiler_directives={"language_level": 3, "cdivision": True, "wraparound": False},
    )


# Cython's workers may import this file.
if __name__ == "__main__":
    plugin = Extension(
        "brstack.engines.emulator.plugin",
        ["src/brstack/engines/emulator/plugin.c"],
        extra_compile_args=[*FLAGS, "-fvisibility=hidden"],
    )
    setup(ext_modules=[*cython_modules(), plugin], cmdclass={"build_ext": BuildExtensions})
