from brstack.engines.software.cache.counter_table import CounterTable as CounterTable

BRANCH: int
NO_BRANCH: int
SYSTEM_CALL: int

class Range:
    length: int
    instructions: int
    branches: int
    last_size: int
    ending: int

class Target:
    place: int
    key: int
