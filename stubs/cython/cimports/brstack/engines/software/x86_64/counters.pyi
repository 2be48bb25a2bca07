from brstack.engines.software.x86_64.counters import Counters as Counters
