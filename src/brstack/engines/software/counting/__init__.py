"""`brstack count`: threads keep counters in the cache, and the supervisor adds them up."""
