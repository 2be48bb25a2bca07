"""Makes the right kind of image for each binary, once."""

import os
import re
from functools import cache

from brstack.model.binary import Binary
from brstack.model.embedded import EmbeddedFiles
from brstack.model.errors import UsageError
from brstack.symbols.elf import Elf
from brstack.symbols.files import VDSO
from brstack.symbols.generated_image import GeneratedCode, JitImage
from brstack.symbols.image import ElfImage, FunctionImage, Image
from brstack.symbols.kernel import KERNEL, KernelImage, ModuleImage
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions


class Images:
    """The image of each recorded binary.

    `release` is the recorded kernel's, as `uname -r` gives it, if that is known.
    """

    def __init__(
        self,
        options: SymbolOptions = DEFAULT_OPTIONS,
        release: str = "",
        embedded: EmbeddedFiles | None = None,
    ) -> None:
        _check(options)
        self.embedded = embedded or EmbeddedFiles()
        self._options = options
        self._release = release
        self._images: dict[Binary, Image] = {}
        self._kernel: KernelImage | None = None
        self.generated = cache(lambda path: GeneratedCode(path, options, self.embedded))

    def __getitem__(self, binary: Binary) -> Image:
        if binary not in self._images:
            self._images[binary] = self._make(binary)
        return self._images[binary]

    def _make(self, binary: Binary) -> Image:
        path = binary.path
        if binary.symbol:
            return FunctionImage(binary, self._options)
        if binary.in_kernel and path.startswith(KERNEL):
            self._kernel = KernelImage(binary, self._options, self._release, self.embedded)
            return self._kernel
        if binary.in_kernel:
            return ModuleImage(binary, self._options, lambda: self._kernel)
        if re.fullmatch(r"/tmp/perf-\d+\.map", path):
            return JitImage(binary, self._options, self.generated(path))
        # With no build id, only the kernel's release says that the vDSO here is the recorded one.
        if path == VDSO and (binary.build_id or self._release == os.uname().release):
            return ElfImage(binary, self._options, self.embedded)
        return (Image if path.startswith(("//", "[")) else ElfImage)(binary, self._options)


def _check(options: SymbolOptions) -> None:
    """A mistyped path would otherwise just mean missing names."""
    if options.symfs and not os.path.isdir(options.symfs):
        raise UsageError(f"--symfs {options.symfs!r} is not a folder")
    if options.kallsyms and not os.path.isfile(options.kallsyms):
        raise UsageError(f"--kallsyms {options.kallsyms!r} is not a file")
    for path in filter(None, (options.vmlinux, *options.binaries)):
        try:
            Elf.open(path).close()
        except OSError as error:
            raise UsageError(f"cannot read {path!r}: {error.strerror}") from None
