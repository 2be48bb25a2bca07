"""Records a command together with its kernel, under QEMU's system mode."""
