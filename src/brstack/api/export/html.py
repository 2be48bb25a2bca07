"""`export html`: one page of tables, a flame graph and annotated functions."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.function_profile import load_functions
from brstack.formats.whole_file import write_whole
from brstack.model.description import Description
from brstack.model.errors import BrstackError, UnsupportedError, warn
from brstack.outputs.html.page import page
from brstack.outputs.summary import Summary
from brstack.profile.annotation import Annotation, Annotator
from brstack.profile.costs import Costs, costs_of
from brstack.profile.functions import Function, FunctionStats
from brstack.symbols.sources import SourceFiles
from brstack.util import progress

_USUAL_FUNCTIONS = 50
_LISTED = 3
_NO_BRANCHES = "its counts need branches, which `brstack record -g` records along with call stacks"


def export_html(request: ExportRequest) -> ExportResult:
    _, paths, output, symbols, tid, options = request
    # A page gets passed around, so it takes no source from wherever a binary points.
    sources = SourceFiles(options.source_folders or (), confined=True)
    description, functions = load_functions(paths, symbols, tid, with_stacks=True)
    profile, notes = functions.profile, [functions.why_no_stacks]
    if profile.is_short:
        notes.append("these counts are short: part of the program was not recorded")
    try:
        costs = costs_of(functions)
    except UnsupportedError as error:
        costs = Costs("", 0, Counter())
        notes.append(str(error))
    code = _Code(Annotator(functions, sources), description)
    hottest = costs.own.most_common(options.functions or _USUAL_FUNCTIONS)
    for function, _ in progress.each(hottest, "annotating", "functions"):
        code.annotate(function)
    notes = [*filter(None, notes), *code.notes()][:_LISTED]
    for note in notes:
        warn(note)
    sources.warn()
    if profile.instructions is not None:
        description = description._replace(format="count")
    summary = Summary(description, profile.samples, profile.branches, profile.contiguous, (), ())
    is_moot = {"samples": profile.is_exact, "branches": not functions.hottest}
    facts = [(name, value) for name, value in summary.facts() if not is_moot.get(name)]
    title = _title(description.command_line) or ", ".join(map(os.path.basename, paths[:_LISTED]))
    text = page(title, facts, functions, costs, code.annotations, code.obstacle, notes)
    write_whole(output, text, sync=False)
    return ExportResult(len(code.annotations), "annotated functions")


class _Code:
    """Annotates functions for the page, and knows why others have no listing."""

    def __init__(self, annotator: Annotator, description: Description) -> None:
        self.annotations: dict[Function, Annotation] = {}
        self._annotator, self._functions = annotator, annotator.functions
        self._is_text = description.format == "perf script text"
        self._stats = {stats.function: stats for stats in self._functions.hottest}
        self._refusals: dict[Function, str] = {}

    def annotate(self, function: Function) -> None:
        if obstacle := self.obstacle(function):
            self._refusals[function] = obstacle
            return
        stats = self._stats.get(function) or FunctionStats(function, 0, 0, 0, 0)
        try:
            self.annotations[function] = self._annotator(stats)
        except BrstackError as error:
            self._refusals[function] = str(error)

    def obstacle(self, function: Function) -> str:
        if not function.binary and not self._is_text:
            return "the recording does not say which file was mapped there"
        if not self._stats:
            image = self._functions.symbolizer.image(function.binary)
            return _NO_BRANCHES if function.end or image.elf else image.why_no_code()
        return self._annotator.obstacle(function) or self._refusals.get(function, "")

    def notes(self) -> list[str]:
        """One reason for each binary says enough, and one binary for each reason."""
        names: dict[str, str] = {}
        for function, reason in self._refusals.items():
            name = self._functions.symbolizer.dso(function.binary)
            if reason != _NO_BRANCHES and name not in names.values():
                names.setdefault(reason, name)
        return [f"no code for {name}: {reason}" for reason, name in names.items()]


def _title(recorder_words: Sequence[str]) -> str:
    """The recorded command, if the recorder's own sets it apart."""
    words = recorder_words[recorder_words.index("--") + 1 :] if "--" in recorder_words else ()
    return shlex.join(words)
