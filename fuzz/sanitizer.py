"""A second copy of the package, whose compiled modules check every access to memory."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# An allocation over the limit becomes a MemoryError.
_OPTIONS = "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=512"


def build(folder: Path) -> dict[str, str]:
    """Compiles the C that `make` generated, where it changed. Gives the environment to run in."""
    unwanted = shutil.ignore_patterns("*.so", "*.egg-info")
    shutil.copytree(ROOT / "src", folder, ignore=unwanted, dirs_exist_ok=True)
    generated = ROOT / "build" / "cython" / "src"
    for source in sorted(generated.rglob("*.c")):
        module = folder / source.relative_to(generated).with_suffix(".so")
        # The engines read no recordings.
        is_current = source.stem == "_cython" or module.with_suffix(".py").exists()
        if "engines" in source.parts or not is_current:
            continue
        if not module.exists() or module.stat().st_mtime < source.stat().st_mtime:
            print(f"compiling {module.relative_to(folder)}", flush=True)
            flags = "-shared", "-fPIC", "-fsanitize=address", "-O0", "-g1", "-DNDEBUG", "-w"
            include = f"-I{sysconfig.get_path('include')}"
            subprocess.run(["gcc", *flags, include, source, "-o", module], check=True)
    # The sanitizer hooks C++'s exceptions, and so needs that runtime from the start.
    preloaded = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    return {
        "PYTHONPATH": str(folder),
        "PYTHONMALLOC": "malloc",
        "LD_PRELOAD": ":".join(preloaded),
        "ASAN_OPTIONS": f"{_OPTIONS}:quarantine_size_mb=16:malloc_context_size=2:handle_sigbus=0",
    }
