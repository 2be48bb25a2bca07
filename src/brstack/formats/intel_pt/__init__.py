"""Intel Processor Trace, as the Intel SDM (volume 3, "Intel Processor Trace") defines it."""
