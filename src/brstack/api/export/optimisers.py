"""The exports of one binary's counts, for an optimiser, a compiler or a linker.

What would give the tool an empty profile raises UsageError, and a weak one warns.
"""

import os
import shlex
from functools import cached_property
from typing import TYPE_CHECKING

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.open import Recording
from brstack.api.profile import load_profile, require_thread
from brstack.formats.whole_file import whole_file, write_whole
from brstack.model.errors import UsageError, warn
from brstack.model.runs import RunBatch
from brstack.outputs.optimisers import checks, density, order, text, tools
from brstack.profile.counts import Profile
from brstack.profile.merged_file import is_profile_file
from brstack.profile.one_binary import BinaryCounts, counts_in
from brstack.symbols.elf import Elf
from brstack.symbols.files import has_code, open_elf

if TYPE_CHECKING:
    from brstack.outputs.optimisers.sources import Sources


class _Job:
    """One export. The recordings are read only when the binary has passed its own checks."""

    def __init__(self, request: ExportRequest) -> None:
        self.request, given = request, request.symbols.binaries
        programs = [path for path in given if not _is_debug_file(path)] or given
        if len(programs) != 1:
            raise UsageError(
                f"export {request.format} needs --binary ELF, once: the file to optimise"
            )
        self.elf = Elf.open(programs[0])

    def __enter__(self) -> "_Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.elf.close()

    @cached_property
    def profile(self) -> Profile:
        profile = load_profile(self.request.inputs, tid=self.request.tid)
        require_thread(self.request.tid, profile)
        checks.check_profile(profile)
        return profile

    @cached_property
    def counts(self) -> BinaryCounts:
        counts = counts_in(self.profile, self.elf.name)
        checks.check_counts(counts, self.elf)
        return counts

    @cached_property
    def debug_info(self) -> Elf:
        return checks.checked_debug_info(self.elf, self.request.symbols)

    @cached_property
    def sources(self) -> "Sources":
        from brstack.outputs.optimisers.sources import Sources

        debug_info = self.debug_info
        return Sources(self.counts, debug_info, self.request.symbols)

    def needed_by_llvm(self) -> int:
        # This warns if functions lack debug info, which llvm-profgen needs even with probes.
        sources = self.sources
        if probes := self.elf.section(".pseudo_probe"):
            totals = density.probe_totals(self.counts, self.elf, probes)
        else:
            totals = sources.for_llvm().totals()
        return density.branches_needed(self.counts, totals)

    def finish(self, contents: bytes | None, needed: int, next_command: str) -> ExportResult:
        counts = self.counts
        checks.check_enough(counts, self.elf, needed, self.profile.is_exact)
        if contents is not None:
            write_whole(self.request.output, contents, sync=False)
        totals = counts.branches, self.profile.branches, needed
        return ExportResult(len(counts.edges), "edges", *totals, next_command)


def export_bolt(request: ExportRequest) -> ExportResult:
    with _Job(request) as job:
        elf = job.elf
        checks.check_for_bolt(elf)
        contents = text.bolt_text(job.counts, elf)
        if not checks.has_relocations(elf) and not checks.is_bolted(elf):
            warn(
                f"{elf.name} has no relocations, so BOLT cannot move its functions: "
                f"{checks.RELOCATIONS_CURE}"
            )
        needed = checks.branches_needed(job.counts)
        return job.finish(contents, needed, tools.after_bolt(elf, request.output))


def export_llvm(request: ExportRequest) -> ExportResult:
    with _Job(request) as job:
        given = f"--unsymbolized-profile={request.output}"
        command = tools.after_llvm(job.elf, job.debug_info, given)
        return job.finish(text.llvm_text(job.counts, job.elf), job.needed_by_llvm(), command)


def export_llvm_contexts(request: ExportRequest) -> ExportResult:
    from brstack.outputs.optimisers.code_facts import CodeFacts, mapping_line
    from brstack.outputs.optimisers.contexts import ContextWriter
    from brstack.profile.inputs import select

    with _Job(request) as job:
        command = tools.after_llvm(job.elf, job.debug_info, f"--perfscript={request.output}")
        inputs, _, _ = select(list(map(_checked_stacks, request.inputs)))
        needed, code = job.needed_by_llvm(), CodeFacts(job.counts, job.elf)
        with whole_file(request.output, sync=False) as file:
            file.write(mapping_line(job.elf))
            for chosen in inputs:
                writer = ContextWriter(code, file.write, request.tid)
                with Recording(chosen.path) as recording:
                    code.spaces = recording.address_spaces()
                    for event in recording.events(spaces=code.spaces):
                        if isinstance(event, RunBatch):
                            writer.add(event)
                writer.flush()
        return job.finish(None, needed, command)


def export_gcc(request: ExportRequest) -> ExportResult:
    from brstack.outputs.optimisers.afdo import afdo_bytes, checked_version

    with _Job(request) as job:
        version = checked_version(job.sources, request.options.gcc_version)
        profile = job.sources.for_gcc(version)
        needed = density.branches_needed(job.counts, profile.totals())
        if version < 16:
            profile.outline()
        else:
            profile.count_cold_lines_once()
        contents = afdo_bytes(profile.functions, version)
        return job.finish(contents, needed, tools.after_gcc(request.output, version))


def export_autofdo(request: ExportRequest) -> ExportResult:
    with _Job(request) as job:
        sources, chosen = job.sources, request.options.autofdo_version
        is_old = chosen == "0.19" if chosen else tools.has_old_autofdo()
        command = tools.after_autofdo(job.elf, sources, request.output, is_old)
        if not command:
            warn("AutoFDO 0.19 makes a working profile only for GCC 11, and only from DWARF 4")
            words = [f"--binary={path}" for path in request.symbols.binaries]
            words += [f"--input={path}" for path in request.inputs]
            words += [f"--tid={request.tid}"] * (request.tid is not None)
            form, suffix = ("gcc", "afdo") if sources.main_gcc_version() else ("llvm", "txt")
            words += "-o", f"{job.elf.name}.{suffix}"
            command = shlex.join(["brstack", "export", form, *words])
        contents = text.autofdo_text(job.counts, job.elf, is_old)
        return job.finish(contents, job.needed_by_llvm(), command)


def export_order(request: ExportRequest) -> ExportResult:
    with _Job(request) as job:
        checks.check_for_linker(job.elf)
        is_mold = request.options.linker == "mold"
        contents = order.hot_sections(job.counts) if is_mold else order.call_graph(job.counts)
        if not contents:
            raise UsageError(f"no function of {job.elf.name} called another: record a longer run")
        command = (tools.after_mold if is_mold else tools.after_lld)(request.output)
        return job.finish(contents, checks.branches_needed(job.counts), command)


def _checked_stacks(path: str) -> str:
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise UsageError("export llvm-contexts reads its input twice, so that must be a file")
    if not is_profile_file(path):
        with Recording(path) as recording:
            about = recording.description
            if about.is_trace or any("callchain" in event.fields for event in about.events):
                return path
    raise UsageError(
        f"{path} has no call stacks: make it with `brstack record -g` or `brstack trace`, "
        "or use `export llvm`, which needs none"
    )


def _is_debug_file(path: str) -> bool:
    elf = open_elf(path)
    return elf is not None and not has_code(elf)
