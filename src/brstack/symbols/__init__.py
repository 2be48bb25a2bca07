"""ELF images, address spaces and the names in them."""
