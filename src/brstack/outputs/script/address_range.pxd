# Some addresses that are spelled alike, as stacks.py keeps them: see RangeText in addresses.py.
from libc.stdint cimport int16_t, uint16_t, uint32_t, uint64_t

cdef struct AddressRange:
    uint64_t first
    uint64_t base
    uint64_t key
    # The sizes of its two texts.
    uint32_t before
    uint32_t after
    # The place of the next span in the same page.
    uint32_t next
    # The last address minus the first.
    uint16_t extent
    # All ones if a number stands between the texts.
    int16_t shown
