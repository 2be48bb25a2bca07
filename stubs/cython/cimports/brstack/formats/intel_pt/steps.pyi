from brstack.formats.intel_pt.steps import StepCache as StepCache

TO_INDIRECT_BRANCH: int
TO_ADDRESS: int
TO_EXIT_AT_ADDRESS: int
TO_EXIT: int
TO_PAGING_CHANGE: int
PAUSED: int
COMPRESSED_RETURN: int
INDIRECT: int
INDIRECT_RETURN: int
ARRIVED: int
ARRIVED_BY_RETURN: int
NO_CODE: int
NEEDS_BIT: int
BAD_RETURN: int
MISSED: int
MISSING: int
RUNS_ON: int
DIRECT: int
CONDITIONAL: int
RETURN: int
NEAR_INDIRECT: int
FAR: int
BLOCKS_A_STEP: int
POOL_SLACK: int

class BlockSummary:
    end: int
    source: int
    target: int
    flags: int
    instructions: int
    exit: int
    is_call: int

class Step:
    next_ip: int
    source: int
    flags: int
    instructions: int
    bits: int
    ending: int
    entries: int
    calls: int
    pooled: int
