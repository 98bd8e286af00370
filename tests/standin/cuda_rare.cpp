// The stand-in libcuda.so.1: entry points that only the interposer's tests call.
#include <map>

#include "cuda_entry.hpp"

using namespace standin;

namespace {

auto &attachments = *new std::map<Handle, int>;

void attach(Handle *context) { attachments[*context = current_context()]++; }

void detach(Handle context) {
  require(context == current_context(), invalid_context);
  attachments[context] ? void(attachments[context]--) : destroy_context(context);
}

void get_page(Handle *page, Address address) {
  require(find_extent(address) && find_extent(address)->page, invalid_value);
  *page = retain_page(find_extent(address)->page);
}

// Mapped pages refuse SYNC_MEMOPS.
void set_pointer_attribute(Address address) {
  require(find_extent(address), invalid_value);
  require(!find_extent(address)->page, not_supported);
}

CUresult allocate_managed(CUdeviceptr *start, size_t size, unsigned) { return call(allocate, start, size); }
CUresult newer_form() { return CUDA_ERROR_NOT_SUPPORTED; }

// What no driver has done yet: it hands out another function than it exports, and from some version on, another form.
const bool has_forms = add_entry("cuMemAllocManaged", 6000, (void *)allocate_managed, nullptr) &&
                       add_entry("cuMemAllocManaged", 11040, (void *)newer_form, nullptr);

}  // namespace

CUresult cuMemAllocManaged(CUdeviceptr *start, size_t size, unsigned flags) { return allocate_managed(start, size, flags); }

ENTRY(cuCtxAttach, , 2000, (CUcontext *context, unsigned)) { return call(attach, context); }
ENTRY(cuCtxDetach, , 2000, (CUcontext context)) { return call(detach, context); }
ENTRY(cuCtxDisablePeerAccess, , 4000, (CUcontext owner)) { return call(disable_peer, owner); }
ENTRY(cuMemRetainAllocationHandle, , 11000, (CUmemGenericAllocationHandle *page, void *address)) {
  return call(get_page, page, address);
}
ENTRY(cuPointerSetAttribute, , 6000, (const void *, CUpointer_attribute, CUdeviceptr address)) {
  return call(set_pointer_attribute, address);
}
