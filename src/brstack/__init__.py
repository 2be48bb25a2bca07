"""perf's branch-stack sampling, on any Linux machine."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Each public name stands here, for type checkers, and in _COMMANDS or _MODULES.
if TYPE_CHECKING:
    from brstack.api.annotate import annotate as annotate
    from brstack.api.count import count as count
    from brstack.api.count_job import CountResult as CountResult
    from brstack.api.diff import diff as diff
    from brstack.api.doctor import doctor as doctor
    from brstack.api.export import export as export
    from brstack.api.first_difference import first_difference as first_difference
    from brstack.api.info import info as info
    from brstack.api.merge import merge as merge
    from brstack.api.open import Recording as Recording
    from brstack.api.open import open as open
    from brstack.api.open_trace import Trace as Trace
    from brstack.api.open_trace import open_trace as open_trace
    from brstack.api.optimize import optimize as optimize
    from brstack.api.profile import load_profile as load_profile
    from brstack.api.record import record as record
    from brstack.api.record_job import RecordResult as RecordResult
    from brstack.api.report import report as report
    from brstack.api.script import script as script
    from brstack.api.selftest import selftest as selftest
    from brstack.api.trace import trace as trace
    from brstack.api.trace_job import TraceResult as TraceResult
    from brstack.model.branch import Branch as Branch
    from brstack.model.branch import BranchType as BranchType
    from brstack.model.errors import BrstackError as BrstackError
    from brstack.model.errors import BrstackWarning as BrstackWarning
    from brstack.model.filters import BranchFilter as BranchFilter
    from brstack.model.runs import Run as Run
    from brstack.model.runs import RunBatch as RunBatch
    from brstack.outputs.listing import Listing as Listing
    from brstack.outputs.table import Report as Report
    from brstack.profile.counts import Profile as Profile
    from brstack.profile.selection import Only as Only
    from brstack.symbols.options import SymbolOptions as SymbolOptions

_COMMANDS = "annotate diff doctor export info merge optimize record report script selftest trace"
_MODULES = {
    "api.count": "count",
    "api.count_job": "CountResult",
    "api.first_difference": "first_difference",
    "api.open": "open Recording",
    "api.open_trace": "open_trace Trace",
    "api.profile": "load_profile",
    "api.record_job": "RecordResult",
    "api.trace_job": "TraceResult",
    "model.branch": "Branch BranchType",
    "model.errors": "BrstackError BrstackWarning",
    "model.filters": "BranchFilter",
    "model.runs": "Run RunBatch",
    "outputs.listing": "Listing",
    "outputs.table": "Report",
    "profile.counts": "Profile",
    "profile.selection": "Only",
    "symbols.options": "SymbolOptions",
} | {f"api.{name}": name for name in _COMMANDS.split()}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        """Imports a public name on first use, so that no command pays for the others."""
        if name not in _HOMES:
            raise AttributeError(f"module 'brstack' has no attribute {name!r}")
        return getattr(importlib.import_module(f"brstack.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
