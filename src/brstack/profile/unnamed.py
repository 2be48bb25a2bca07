"""Says how to make a runtime name its generated code, when hot code has no names."""

import os
import re
from collections import Counter

from brstack.model.errors import warn
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.generated_image import JitImage

_HOT_SHARE = 0.05
# By the file name of the runtime's program or library.
_REMEDIES = {
    r"node(js)?|libnode\.so.*": "run node with --perf-basic-prof",
    r"deno": "run deno with --v8-flags=--perf-basic-prof",
    r"libjvm\.so": "run java with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit, "
    "or run `jcmd PID Compiler.perfmap` now",
    r"libcoreclr\.so|libclrjit\.so": "set DOTNET_PerfMapEnabled=1",
    r"beam\.smp": "run erl with +JPperf map",
    r"(lib)?ruby[-.\d]*(\.so.*)?": "run ruby 3.3 or later with --yjit-perf",
    r"php.*|opcache\.so": "run php with -d opcache.jit_debug=0x10",
    r"(lib)?luajit.*": "build LuaJIT with -DLUAJIT_USE_PERFTOOLS",
    r"wasmtime": "run wasmtime with --profile=perfmap",
    r"libjulia.*": "set ENABLE_JITPROFILING=1",
    r"qemu-.*": "run QEMU 8 or later with -perfmap",
}
_ANY_RUNTIME = "have its runtime write /tmp/perf-PID.map or a jitdump file"


def warn_of_unnamed_code(
    counts: Counter[int], symbolizer: Symbolizer, basis: str = "branches"
) -> None:
    """`counts` gives the branches, or whatever `basis` names, of each binary by its number."""
    images = {number: symbolizer.image(number) for number in counts}
    unnamed = sum(
        counts[number]
        for number, image in images.items()
        if isinstance(image, JitImage) and not len(image.symbols)
    )
    if not unnamed or unnamed < _HOT_SHARE * counts.total():
        return
    names = {os.path.basename(binary.path) for binary in symbolizer.binaries}
    remedies = [
        remedy
        for pattern, remedy in _REMEDIES.items()
        if any(re.fullmatch(pattern, name) for name in names)
    ]
    warn(
        f"{unnamed / counts.total():.0%} of the {basis} are in generated code that has no names: "
        + "; ".join(remedies or [_ANY_RUNTIME])
    )
