"""Prints a thread's call tree, as LLDB's `thread trace dump function-calls` does."""

from brstack.execution.calls import CallStacks, StackChanges
from brstack.execution.endings import NamedSignal, ProcessEnd
from brstack.execution.replay import Execution
from brstack.outputs.traces.changes import TreeLines
from brstack.outputs.traces.insns import Write, heading
from brstack.util.text import printable


def print_calls(execution: Execution, write: Write, deepest: int = 2**63) -> None:
    stacks = CallStacks(execution)
    names: list[bytes] = []
    lines, instruction, has_heading = TreeLines(names, deepest, execution.origin), 0, False

    def note(what: NamedSignal | ProcessEnd) -> None:
        kind = "signal" if isinstance(what, NamedSignal) else "end"
        write(lines.finish(instruction) + f"<{kind}: {what}>\n".encode())

    execution.on_signal = note
    for item in stacks:
        if not has_heading:
            has_heading = True
            write(heading(execution, item.tid))
        if isinstance(item, StackChanges):
            names += ("`".join(label).encode() for label in stacks.labels[len(names) :])
            instruction = item.instruction
            write(lines.format(item.changes))
        else:
            write(lines.finish(instruction) + f"<error: {printable(item.message)}>\n".encode())
    write(lines.finish(instruction))
