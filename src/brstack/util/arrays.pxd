from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.string cimport memcpy


cdef inline int append(bytearray array, const void *data, Py_ssize_t size) except -1:
    PyByteArray_Resize(array, len(array) + size)
    memcpy(PyByteArray_AS_STRING(array) + len(array) - size, data, size)
    return 0
