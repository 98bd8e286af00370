// Stands in for UCX's libucm.so.0, and notes the last range that it was told has gone.
#include <dlfcn.h>
#include <stddef.h>

size_t ucm_last_unmapped[2];

void ucm_vm_munmap(void *address, size_t size) {
  ucm_last_unmapped[0] = (size_t)address;
  ucm_last_unmapped[1] = size;
}

// Finds the function that UCX would patch. It is no tail call, so that this library is the caller.
void ucm_find(const char *name, void **found) { *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }
