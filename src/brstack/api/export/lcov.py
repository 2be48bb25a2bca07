"""`export lcov`: the lines, functions and branches that ran and that never did."""

import os
from collections import defaultdict

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.profile import load_profile
from brstack.formats.whole_file import write_whole
from brstack.model.binary import Binary
from brstack.model.errors import FormatError, UsageError, warn
from brstack.outputs.lcov import lcov_text
from brstack.profile.counts import Profile
from brstack.profile.coverage import BinaryCoverage, FileCoverage
from brstack.symbols.checksum import checksum
from brstack.symbols.files import canonical_id, has_code, has_section, open_elf
from brstack.symbols.image import ElfImage
from brstack.symbols.images import Images
from brstack.symbols.lines import LineTable


def export_lcov(request: ExportRequest) -> ExportResult:
    """Covers the binaries that were given, or else those that ran and hold their debug info."""
    profile = load_profile(request.inputs, request.tid)
    _check(profile, request)
    images = Images(request.symbols, embedded=profile.embedded)
    files: defaultdict[str, FileCoverage] = defaultdict(FileCoverage)
    for number, image in _given(profile, images, request) or _with_debug_info(profile, images):
        debug_info, decoder = image.files.debug_info, image.decoder("")
        if not debug_info:
            raise UsageError(f"{image.path} has no debug info: build it with -g")
        if not decoder:
            raise FormatError(f"cannot disassemble {image.path}: its processor is unknown")
        table = LineTable(debug_info, request.symbols, image.format_name)
        BinaryCoverage(profile, number, image, table, decoder).add_to(files)
    if not files:
        raise UsageError(
            "no binary that ran holds source lines: build with -g, or name one whose debug info is "
            "in another file with --binary"
        )
    write_whole(request.output, lcov_text(files).encode(), sync=False)
    lines = sum(len(file.lines) for file in files.values())
    ran = sum(len(+file.lines) for file in files.values())
    return ExportResult(lines, f"lines, of which {lines - ran:,} never ran")


def _check(profile: Profile, request: ExportRequest) -> None:
    if not profile.is_exact:
        raise UsageError(
            "samples cannot show that a line never ran: count the run, with "
            "`brstack count -o FILE -- COMMAND`"
        )
    if profile.is_short:
        raise UsageError(
            "part of the run is not in the recording, so a line with no count may yet have run: "
            "count the whole run, with `brstack count -o FILE -- COMMAND`"
        )
    if request.tid is not None and not profile.branches:
        raise UsageError(f"the recording has no branches of thread {request.tid}")


def _with_debug_info(profile: Profile, images: Images) -> list[tuple[int | None, ElfImage]]:
    """The system's libraries keep theirs in other files, which leaves the user's own."""
    found: list[tuple[int | None, ElfImage]] = []
    for number, binary in enumerate(profile.binaries):
        if not isinstance(image := images[binary], ElfImage):
            continue
        if image.elf and has_section(image.elf, ".debug_info", ".zdebug_info"):
            found.append((number, image))
        elif not image.elf and binary.path.startswith("/"):
            warn(f"left out of the coverage: {image.why_no_code()}")
    return found


def _given(
    profile: Profile, images: Images, request: ExportRequest
) -> list[tuple[int | None, ElfImage]]:
    """A binary that is not in the profile never ran, unless another build of it did."""
    found: dict[Binary, int | None] = {}
    for path in request.symbols.binaries:
        if not (elf := open_elf(path)) or not has_code(elf):
            continue
        build_id, name = canonical_id(elf.build_id), os.path.basename(os.path.realpath(path))
        identity = build_id or checksum(elf)
        recorded = list(enumerate(profile.binaries))
        same = {b: n for n, b in recorded if identity in (b.build_id, b.checksum)}
        if not same and any(os.path.basename(b.path) == name for _, b in recorded):
            raise UsageError(f"{path} is another build than the one that ran")
        if not same:
            warn(f"{path} never ran")
            found[Binary(build_id, os.path.abspath(path))] = None
        found |= same
    pairs = ((number, images[binary]) for binary, number in found.items())
    return [(number, image) for number, image in pairs if isinstance(image, ElfImage)]
