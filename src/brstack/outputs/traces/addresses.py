"""Gives the bare addresses of executed instructions. They show no gaps, so those are bridged."""

from array import array
from collections.abc import Iterator

from brstack.execution.replay import Execution
from brstack.outputs.traces import insns
from brstack.stream.gaps import bridge_gaps


def address_arrays(execution: Execution) -> Iterator["array[int]"]:
    return insns.address_arrays(_bridged(execution))


def print_addresses(execution: Execution, write: insns.Write) -> None:
    insns.print_addresses(_bridged(execution), write)


def _bridged(execution: Execution) -> Execution:
    events = bridge_gaps(execution._events)
    return Execution(events, execution.images, execution.choice, execution.within)
