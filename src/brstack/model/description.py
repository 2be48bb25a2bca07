"""What a recording says about itself."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from brstack.model.filters import BranchFilter

# The fields that every recording made here holds, by the names that `script -F` uses.
BASIC_FIELDS = frozenset({"ip", "tid", "time", "period", "brstack"})
# The type of an event that is known only from text. Its fields may include `comm` and `event`.
NO_TYPE = -1
# A recording gets a warning if its error, or the time that it missed, is above this.
POOR_SHARE = 0.1


class SampledEvent(NamedTuple):
    """An event that triggers samples. A run's `event` is an index into a list of these.

    `type` and `config` are perf_event_attr's; the defaults mean `branches`. `fields` names what
    its samples hold: any of BASIC_FIELDS, `cpu`, `addr` and `callchain`. `is_monotonic` says that
    their times are known to be CLOCK_MONOTONIC's.
    """

    name: str = "branches:u"
    branch_filter: BranchFilter = BranchFilter.ANY | BranchFilter.U
    period: int | None = None
    frequency: int | None = None
    type: int = 0
    config: int = 4
    fields: frozenset[str] = BASIC_FIELDS
    is_monotonic: bool = False


class Accuracy(NamedTuple):
    """How far to trust a recording's profile. Each is a share of 1, or None if it is not known.

    `error` estimates how many of the branches chance has given to the wrong edge. `unsampled` is
    the part of the program's processor time in which no burst could be taken.
    """

    error: float | None = None
    unsampled: float | None = None

    @property
    def is_noisy(self) -> bool:
        return (self.error or 0) > POOR_SHARE

    def __str__(self) -> str:
        wordings = "sampling error about {:.1%}", "{:.1%} of the processor time not sampled"
        parts = zip(wordings, self, strict=True)
        return ", ".join(words.format(share) for words, share in parts if share is not None)


class Description(NamedTuple):
    """A recording's header. Whatever it does not record is empty.

    `engine` is set only by brstack's own recorder. `arch` is spelled as by `uname -m`.
    `build_ids` is keyed by path. `is_trace` says that the runs are a complete trace, not samples.
    `accuracy` comes at a recording's end, so it is known once the events have been read.
    `aux_trace` names the kind of hardware trace that lies undecoded beside any samples.
    `is_partial` says that a trace was told to keep only one function's calls, or only its end.
    """

    events: tuple[SampledEvent, ...] = (SampledEvent(),)
    engine: str = ""
    command_line: tuple[str, ...] = ()
    format: str = ""
    recorder: str = ""
    arch: str = ""
    hostname: str = ""
    os_release: str = ""
    cpu: str = ""
    build_ids: Mapping[str, bytes] = MappingProxyType({})
    is_trace: bool = False
    accuracy: Accuracy = Accuracy()
    aux_trace: str = ""
    is_partial: bool = False

    @property
    def keeps_calls(self) -> bool:
        """Whether some branch stacks hold the open calls, in place of the latest branches."""
        return any(BranchFilter.STACK in event.branch_filter for event in self.events)

    @property
    def undecoded(self) -> str:
        """Completes the sentence `The file ...`, or is empty. Intel PT has a reader of its own."""
        if self.aux_trace in ("", "Intel PT"):
            return ""
        return (
            f"holds {self.aux_trace} trace data, which brstack does not decode: "
            "`perf inject --itrace=i1000il` turns a trace into branch stacks"
        )
