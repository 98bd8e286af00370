# Exports a block through DLPack, as a vector of bytes. Its consumer may let go of it on any thread.

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t
from libc.stdlib cimport calloc

cdef extern from "Python.h":
    int Py_IsInitialized() nogil

cdef struct Tensor:
    void *data
    int32_t device_type, device_id, dimensions
    uint8_t type_code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t offset

cdef struct Unversioned:
    Tensor tensor
    void *export
    void (*deleter)(Unversioned *) noexcept nogil

cdef struct Versioned:
    uint32_t major, minor
    void *export
    void (*deleter)(Versioned *) noexcept nogil
    uint64_t flags
    Tensor tensor

# The consumer gets one of the two forms.
cdef struct Export:
    Unversioned unversioned
    Versioned versioned
    int64_t size, stride
    void *owner

cdef enum:
    UNSIGNED_INTEGER = 1


cdef void end_export(void *export) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>(<Export *>export).owner)
    free(export)


cdef void delete_unversioned(Unversioned *tensor) noexcept nogil:
    end_export(tensor.export)


cdef void delete_versioned(Versioned *tensor) noexcept nogil:
    end_export(tensor.export)


cdef void delete_unless_consumed(object capsule) noexcept:
    # A consumer renames the capsule.
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_unversioned(<Unversioned *>PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<Versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned"))


def dlpack_capsule(owner, uintptr_t address, int64_t size, int device_type, int device_id, bint versioned):
    """The capsule, and then its consumer, keep `owner` alive."""
    cdef Export *export = <Export *>calloc(1, sizeof(Export))
    if not export:
        raise MemoryError()
    Py_INCREF(owner)
    export.size, export.stride, export.owner = size, 1, <void *>owner
    cdef Tensor tensor = Tensor(
        <void *>address, device_type, device_id, 1, UNSIGNED_INTEGER, 8, 1, &export.size, &export.stride, 0
    )
    export.unversioned = Unversioned(tensor, export, delete_unversioned)
    export.versioned = Versioned(1, 0, export, delete_versioned, 0, tensor)
    if versioned:
        return PyCapsule_New(&export.versioned, "dltensor_versioned", delete_unless_consumed)
    return PyCapsule_New(&export.unversioned, "dltensor", delete_unless_consumed)
