"""The back end for x86-64: all that names a register or an instruction."""
