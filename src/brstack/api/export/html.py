"""`export html`: one page of tables, a flame graph and annotated functions."""

import os
import shlex
from collections.abc import Iterator, Sequence

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.function_profile import load_functions
from brstack.api.open import Recording
from brstack.execution.replay import Execution, ThreadChoice
from brstack.formats.whole_file import write_whole
from brstack.model.errors import BrstackError, warn
from brstack.model.events import Event
from brstack.outputs.html.page import page
from brstack.outputs.summary import Summary
from brstack.profile import flames
from brstack.profile.annotation import Annotation, Annotator
from brstack.profile.functions import Function
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.sources import SourceFiles
from brstack.util import progress

_USUAL_FUNCTIONS = 50
_LISTED = 3


def export_html(request: ExportRequest) -> ExportResult:
    _, paths, output, symbols, tid, options = request
    # A page gets passed around, so it takes no source from wherever a binary points.
    sources = SourceFiles(options.source_folders or (), confined=True)
    stacks = _Stacks(tid)
    description, functions = load_functions(paths, symbols, tid, stacks.watch)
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
    notes = [*stacks.notes, *(f"no code for {name}: {why}" for why, name in reasons.items())]
    notes = notes[:_LISTED]
    for note in notes:
        warn(note)
    sources.warn()
    summary = Summary(description, profile.samples, profile.branches, profile.contiguous, (), ())
    title = _title(description.command_line) or ", ".join(map(os.path.basename, paths[:_LISTED]))
    text = page(title, summary.facts(), functions, annotations, obstacle, stacks.flames, notes)
    write_whole(output, text, sync=False)
    return ExportResult(len(annotations), "annotated functions")


def _title(recorder_words: Sequence[str]) -> str:
    """The recorded command, if the recorder's own sets it apart."""
    words = recorder_words[recorder_words.index("--") + 1 :] if "--" in recorder_words else ()
    return shlex.join(words)


class _Stacks:
    """Follows the call stacks of a recording that has them."""

    def __init__(self, tid: int | None) -> None:
        self.flames: flames.Flames | None = None
        self.notes: list[str] = []
        self._tid, self._has_read_all = tid, False

    def watch(self, recording: Recording, events: Iterator[Event]) -> Iterator[Event]:
        description, spaces = recording.description, recording.address_spaces()
        if description.is_trace:
            choice = ThreadChoice(recording.name, self._tid, takes_all=True)
            images = ProcessImages(spaces, description.arch)
            try:
                self.flames = flames.of_trace(Execution(self._all_of(events), images, choice))
            except BrstackError as error:
                # With no code at hand there are still the tables, but a reader's failure stands.
                if not self._has_read_all:
                    raise
                self.notes.append(str(error))
        elif flames.stacked_events(description):
            self.flames = flames.of_samples(events, description, spaces, self._tid)
        return events

    def _all_of(self, events: Iterator[Event]) -> Iterator[Event]:
        yield from events
        self._has_read_all = True
