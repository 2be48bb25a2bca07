# The types of the functions of libdw that unit_tables.py calls through pointers.

ctypedef int (*Getter)(size_t source, void *result) noexcept
ctypedef size_t (*Finder)(size_t die, unsigned name, void *attribute) noexcept
ctypedef size_t (*Indexer)(size_t table, size_t index) noexcept
ctypedef size_t (*TextOf)(size_t source) noexcept
ctypedef size_t (*FileOf)(size_t row, size_t time, size_t size) noexcept
ctypedef int (*TagOf)(size_t die) noexcept
