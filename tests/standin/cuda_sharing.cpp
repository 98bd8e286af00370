// The stand-in libcuda's calls that pass a page to another process.
#include "cuda_entry.hpp"

using namespace standin;

ENTRY(cuMemExportToShareableHandle, , 10020,
      (void *descriptor, CUmemGenericAllocationHandle page, CUmemAllocationHandleType, unsigned long long)) {
  return call(export_page, descriptor, page);
}
ENTRY(cuMemImportFromShareableHandle, , 10020,
      (CUmemGenericAllocationHandle *page, void *descriptor, CUmemAllocationHandleType)) {
  return call(import_page, page, descriptor);
}
