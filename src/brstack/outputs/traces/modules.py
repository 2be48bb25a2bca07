"""The modules of an exported bundle: copies of the files that ran, and of other code as ELF."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from brstack.arch.processors import PROCESSORS
from brstack.execution.span import Span
from brstack.formats.elf_writer import elf_file
from brstack.symbols.blocks import PAGE_SHIFT, pages_of
from brstack.symbols.elf import Elf
from brstack.symbols.image import Image

_PAGE = 1 << PAGE_SHIFT
_PART = 1 << 20
_HALT = b"\xf4"
Module = dict[str, object]


class _Loaded:
    """What ran of one image at one address. It `differs` if that is not what its file holds."""

    def __init__(self, image: Image | None) -> None:
        self.image = image
        self.differs = not (image and image.elf and image.elf.segments and image.path[0] == "/")
        self.bias: int | None = None
        self.codes: dict[int, bytes] = {}

    def pages(self) -> dict[int, bytearray]:
        pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_HALT * _PAGE))
        for start, whole in self.codes.items():
            for page in pages_of(start, start + len(whole)):
                skip = start - (page << PAGE_SHIFT)
                code = whole[max(-skip, 0) : _PAGE - skip]
                pages[page][max(skip, 0) : max(skip, 0) + len(code)] = code
        return pages


class ExecutedCode:
    """The code that one process ran."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[Image | None, int], _Loaded] = {}

    def add(self, span: Span) -> None:
        region = span.space.find(span.start)
        key = (region.image, region.base) if region else (None, 0)
        if key not in self._loaded:
            self._loaded[key] = _Loaded(key[0])
        loaded = self._loaded[key]
        if len(span.code) <= len(loaded.codes.get(span.start, b"")):
            return
        loaded.codes[span.start] = span.code
        if region and not loaded.differs:
            image, offset = region.image, region.file_offset(span.start)
            if loaded.bias is None:
                loaded.bias = span.start - (image.address_of(offset) or 0)
            loaded.differs = image.code(offset, len(span.code)) != span.code

    def modules(self, store: "ModuleStore") -> Iterator[Module]:
        pages: dict[int, bytearray] = {}
        for loaded in self._loaded.values():
            if loaded.image and loaded.image.elf and not loaded.differs:
                yield store.copy(loaded.image.elf, loaded.image.path, loaded.bias or 0)
            else:
                pages |= loaded.pages()
        for _, row in groupby(enumerate(sorted(pages)), lambda pair: pair[1] - pair[0]):
            numbers = [page for _, page in row]
            yield store.wrap(numbers[0] << PAGE_SHIFT, b"".join(pages[page] for page in numbers))


class ModuleStore:
    """Writes each module once, under its own name in a numbered folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[object, str] = {}

    def copy(self, elf: Elf, path: str, bias: int) -> Module:
        # The recording chose this name, and the file may have been found under another.
        name = os.fsdecode(os.fsencode(os.path.basename(path))[:255]).lstrip(".") or "module"
        parts = (elf.read(at, _PART) for at in range(0, elf.size, _PART))
        file = self._save(elf.build_id or path, name, parts)
        address = (bias + min(segment.address for segment in elf.segments)) % 2**64
        module = {"systemPath": path, "file": file}
        uuid = {"uuid": elf.build_id.hex().upper()} if elf.build_id else {}
        return {**module, "loadAddress": f"{address:#x}", **uuid}

    def wrap(self, address: int, code: bytes) -> Module:
        name = f"code-{address:x}"
        library = elf_file(PROCESSORS["x86_64"], code, {}, entry=None, address=address)
        file = self._save((address, code), name, [library])
        return {"systemPath": file, "file": file, "loadAddress": f"{address:#x}"}

    def _save(self, key: object, name: str, parts: Iterable[bytes]) -> str:
        if key not in self._files:
            self._files[key] = file = f"modules/{len(self._files)}/{name}"
            os.makedirs(os.path.dirname(f"{self._folder}/{file}"))
            with open(f"{self._folder}/{file}", "xb") as copy:
                copy.writelines(parts)
        return self._files[key]
