# Some addresses that are spelled alike, as ranges.py keeps them: a text, then their distance in hex
# from `base` if that is shown, and then another text.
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

cdef enum:
    HINTS = 1 << 19


cdef inline char *texts(AddressRange *range_) noexcept:
    return <char *>(range_ + 1)


cdef inline bint covers(AddressRange *range_, uint64_t key, uint64_t address) noexcept:
    return range_.key == key and address - range_.first <= range_.extent


cdef inline uint32_t *hint(uint32_t *hints, uint64_t key, uint64_t address) noexcept:
    """Neighbours in the code have neighbouring hints."""
    return hints + ((address >> 4) + (address >> 23) + key * 4099 & HINTS - 1)


cdef inline AddressRange *hinted(
    char *store, uint32_t *hints, uint64_t key, uint64_t address
) noexcept:
    return <AddressRange *>(store + hint(hints, key, address)[0])
