"""Summed counts for BOLT, llvm-profgen and AutoFDO, which do the symbolising themselves."""
