"""A POWER program with one labelled branch of every kind."""

from brstack.model.branch import Branch
from brstack.model.filters import BranchFilter
from support.synthetic import addresses
from support.tools import run, tool

# Each label's instruction, type and kinds.
BRANCHES = {
    "jump": ("b _start", "UNCOND", "any"),
    "call": ("bl _start", "CALL", "any_call,call"),
    "return": ("blr", "RET", "any_ret"),
    "loop": ("bdnz _start", "COND", "cond"),
    "switch": ("bctr", "IND", "ind_jmp"),
    "maybe_switch": ("beqctr", "COND", "cond,ind_jmp"),
    "maybe_return": ("bnelr", "COND_RET", "cond,any_ret"),
    "maybe_call": ("bcl 12, 14, _start", "COND_CALL", "cond,any_call,call"),
    "call_counter": ("bctrl", "IND_CALL", "any_call,ind_call"),
    "maybe_call_counter": ("bcctrl 12, 2", "COND_CALL", "cond,any_call,ind_call"),
    "maybe_call_link": ("bclrl 12, 2", "COND_CALL", "cond,any_call,ind_call"),
}


def build(folder):
    """The program, and an untyped entry for each label."""
    lines = "".join(f"{label}: {code}\n" for label, (code, _, _) in BRANCHES.items())
    source = f".abiversion 2\n.globl _start\n_start: nop\n{lines}"
    run(tool("powerpc64le-linux-gnu-as"), "-o", folder / "power.o", input=source)
    run(tool("powerpc64le-linux-gnu-ld"), "--build-id", "-o", folder / "power", folder / "power.o")
    at = addresses(folder / "power")
    return folder / "power", {label: Branch(at[label], at["_start"], 0) for label in BRANCHES}


def selected(words):
    wanted = BranchFilter.parse(words)
    return [
        label
        for label, (_, _, kinds) in BRANCHES.items()
        if wanted & BranchFilter.parse(f"any,{kinds}")
    ]
