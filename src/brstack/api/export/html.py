"""`export html`: one page of tables, a flame graph and annotated functions."""

import os
import shlex
from collections.abc import Sequence

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.function_profile import load_functions
from brstack.formats.whole_file import write_whole
from brstack.model.errors import BrstackError, warn
from brstack.outputs.html.page import page
from brstack.outputs.summary import Summary
from brstack.profile.annotation import Annotation, Annotator
from brstack.profile.flames import flames_of
from brstack.profile.functions import Function
from brstack.symbols.sources import SourceFiles
from brstack.util import progress

_USUAL_FUNCTIONS = 50
_LISTED = 3


def export_html(request: ExportRequest) -> ExportResult:
    _, paths, output, symbols, tid, options = request
    # A page gets passed around, so it takes no source from wherever a binary points.
    sources = SourceFiles(options.source_folders or (), confined=True)
    description, functions = load_functions(paths, symbols, tid, with_stacks=True)
    annotator, profile = Annotator(functions, sources), functions.profile
    annotations: dict[Function, Annotation] = {}
    refusals: dict[Function, str] = {}

    def obstacle(function: Function) -> str:
        if not function.binary and description.format != "perf script text":
            return "the recording does not say which file was mapped there"
        return annotator.obstacle(function) or refusals.get(function, "")

    hottest = functions.hottest[: options.functions or _USUAL_FUNCTIONS]
    for stats in progress.each(hottest, "annotating", "functions"):
        try:
            annotations[stats.function] = annotator(stats)
        except BrstackError as error:
            refusals[stats.function] = str(error)
    # One reason for each binary says enough, and one binary for each reason.
    reasons: dict[str, str] = {}
    for function in refusals:
        if (name := functions.symbolizer.dso(function.binary)) not in reasons.values():
            reasons.setdefault(obstacle(function), name)
    notes = [
        *filter(None, [functions.why_no_stacks]),
        *(f"no code for {name}: {why}" for why, name in reasons.items()),
    ]
    notes = notes[:_LISTED]
    for note in notes:
        warn(note)
    sources.warn()
    summary = Summary(description, profile.samples, profile.branches, profile.contiguous, (), ())
    title = _title(description.command_line) or ", ".join(map(os.path.basename, paths[:_LISTED]))
    text = page(
        title, summary.facts(), functions, annotations, obstacle, flames_of(functions), notes
    )
    write_whole(output, text, sync=False)
    return ExportResult(len(annotations), "annotated functions")


def _title(recorder_words: Sequence[str]) -> str:
    """The recorded command, if the recorder's own sets it apart."""
    words = recorder_words[recorder_words.index("--") + 1 :] if "--" in recorder_words else ()
    return shlex.join(words)
