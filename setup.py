"""Compiles every module whose first line is a Cython directive, and the plug-in for QEMU."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithoutRunPaths(build_ext):
    """pyenv's and conda's Pythons would make each module search their own folder, anywhere."""

    def build_extensions(self) -> None:
        linker = [word for word in self.compiler.linker_so if not word.startswith("-Wl,-rpath,")]
        self.compiler.set_executable("linker_so", linker)
        super().build_extensions()


def is_compiled(path: Path) -> bool:
    if path.parent.name == "x86_64" and not sysconfig.get_platform().endswith("x86_64"):
        return False  # the software engine's back end
    return path.read_text(encoding="utf-8").startswith("# cython:")


extensions = [
    Extension(
        ".".join(path.relative_to("src").with_suffix("").parts),
        [str(path)],
        extra_compile_args=["-O2", "-g0"],
    )
    for path in sorted(Path("src").rglob("*.py"))
    if is_compiled(path)
]

plugin = Extension(
    "brstack.engines.emulator.plugin",
    ["src/brstack/engines/emulator/plugin.c"],
    extra_compile_args=["-O2", "-g0", "-fvisibility=hidden"],
)

compiled = cythonize(
    extensions,
    build_dir="build/cython",
    include_path=["src"],
    compiler_directives={"language_level": 3, "cdivision": True, "wraparound": False},
)

setup(
    ext_modules=[*compiled, plugin],
    cmdclass={"build_ext": BuildWithoutRunPaths},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
