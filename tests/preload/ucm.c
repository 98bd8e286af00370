// Stands in for UCX's libucm.so.0, and notes the last range that it was told has gone.
#include <stddef.h>

size_t ucm_last_unmapped[2];

void ucm_vm_munmap(void *address, size_t size) {
  ucm_last_unmapped[0] = (size_t)address;
  ucm_last_unmapped[1] = size;
}
