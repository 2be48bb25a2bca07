from brstack.formats.intel_pt.walker import Walker as Walker

CALL_RING: int
