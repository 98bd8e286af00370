// Plain allocations and pages, all pieces of one sparse file, so that they can move and be shared.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "machine.hpp"

namespace standin {
namespace {

struct Piece {
  size_t offset, size;
  int device;
  int references;
  // An exported piece keeps its bytes for good, since another process may have it.
  bool is_exported = false;
  // An imported page is known only by this mapping of it.
  void *imported = nullptr;
};

auto &extents = *new std::map<Address, Extent>;
auto &reservations = *new std::map<Address, size_t>;
// Those of pages under their handles, and those of plain allocations under their addresses.
auto &pieces = *new std::map<Handle, Piece>;
auto &used = *new std::map<int, size_t>;
size_t file_size = 0;
uint64_t last_id = 0;

int file() {
  static const int descriptor = memfd_create("standin", MFD_CLOEXEC);
  return descriptor;
}

size_t whole_pages(size_t size) { return (size + page_size - 1) / page_size * page_size; }

Piece take(size_t size, int device) {
  require(size <= device_bytes() - used[device], out_of_memory);
  require(ftruncate(file(), file_size + whole_pages(size)) == 0, out_of_memory);
  Piece piece{file_size, size, device, 1};
  file_size += whole_pages(size);
  used[device] += size;
  return piece;
}

void let_go(Handle key) {
  auto found = pieces.find(key);
  if (found == pieces.end() || --found->second.references) return;
  const Piece &piece = found->second;
  if (piece.imported) {
    munmap(piece.imported, piece.size);
  } else {
    if (!piece.is_exported)
      fallocate(file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, piece.offset, whole_pages(piece.size));
    used[piece.device] -= piece.size;
  }
  pieces.erase(found);
}

Address close_off(Address start, size_t size, int flags) {
  void *at = mmap((void *)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
  require(at != MAP_FAILED, out_of_memory);
  return (Address)at;
}

Address take_addresses(size_t size, size_t alignment) {
  require(size < SIZE_MAX / 2, out_of_memory);
  Address low = close_off(0, size + alignment, 0), start = (low + alignment - 1) / alignment * alignment;
  munmap((void *)low, start - low);
  munmap((void *)(start + size), low + alignment - start);
  return start;
}

void place(Address start, size_t size, int protection, int descriptor, size_t offset) {
  require(mmap((void *)start, size, protection, MAP_SHARED | MAP_FIXED, descriptor, offset) != MAP_FAILED,
          out_of_memory);
}

Address add_allocation(size_t size, int device, unsigned flags, int descriptor, size_t offset,
                       Handle context = current_context()) {
  Address start = take_addresses(whole_pages(size), page_size);
  place(start, whole_pages(size), PROT_READ | PROT_WRITE, descriptor, offset);
  extents[start] = {start, size, device, context, 0, ++last_id, flags, 0};
  return start;
}

Address allocate_on(int device, size_t size, unsigned flags, Handle context = current_context()) {
  require(size > 0, invalid_value);
  Piece piece = take(size, device);
  Address start = add_allocation(size, device, flags, file(), piece.offset, context);
  pieces[start] = piece;
  return start;
}

void require_allocation(Address start, bool is_pinned) {
  const Extent *extent = find_extent(start);
  require(extent && extent->start == start && !extent->page && (extent->device == on_host) == is_pinned, invalid_value);
}

void remove_allocation(Address start) {
  auto removed = extents.extract(start);
  require(!removed.empty(), invalid_value);
  munmap((void *)start, whole_pages(removed.mapped().size));
  let_go(start);
}

thread_local int plain_failure = 0, pinned_failure = 0;

enum Step { reserving, creating, mapping, opening };
int refused_step = 0, refusal = 0;

void take_step(Step step) { require(!refusal || step != refused_step, Error(refusal)); }

void wait_and_free(Address start, bool is_pinned) {
  Handle context = current_context();
  if (!start) return;
  require_allocation(start, is_pinned);
  forbid_during_capture();
  if (!find_extent(start)->mempool) wait_as_a_free(context);
  remove_allocation(start);
}

bool overlaps(Address start, size_t size) {
  auto next = extents.lower_bound(start);
  return find_extent(start) || (next != extents.end() && next->first < start + size);
}

std::vector<Extent *> pages_in(Address start, size_t size) {
  std::vector<Extent *> pages;
  Address at = start;
  for (; at < start + size; at += pages.back()->size) {
    require(extents.count(at) && extents[at].page, invalid_value);
    pages.push_back(&extents[at]);
  }
  require(size > 0 && at == start + size, invalid_value);
  return pages;
}

// Addresses that are not the machine's are pageable host memory, which only a copy may use. A copy also reaches the plain
// allocations of a device that is no peer, but not its pages or its stream-ordered memory.
void require_reachable(Address start, size_t size, Handle stream, bool may_be_pageable) {
  Handle context = 0;
  get_stream_context(stream, &context);
  auto after = reservations.upper_bound(start);
  bool is_reserved = after != reservations.begin() && start < std::prev(after)->first + std::prev(after)->second;
  if (may_be_pageable && !is_reserved && !find_extent(start)) return;
  int device = device_of(context);
  for (Address at = start; at < start + size;) {
    const Extent *extent = find_extent(at);
    require(extent, invalid_value);
    bool is_near = extent->device == on_host || extent->device == device || (may_be_pageable && extent->context);
    require(extent->page ? extent->open_to >> device & 1 : is_near || is_peer(context, extent->context), invalid_value);
    at = extent->start + extent->size;
  }
}

}  // namespace

const Extent *find_extent(Address address) {
  auto after = extents.upper_bound(address);
  if (after == extents.begin()) return nullptr;
  const Extent &extent = std::prev(after)->second;
  return address < extent.start + extent.size ? &extent : nullptr;
}

size_t page_cache_bytes(int device) { return device < 2 ? setting("STANDIN_PAGE_CACHE_MIB", 0) << 20 : 0; }

void get_memory_info(size_t *free, size_t *total) {
  int device = device_of(current_context());
  if (free) *free = device_bytes() - std::min(used[device] + page_cache_bytes(device), device_bytes());
  if (total) *total = device_bytes();
}

void allocate_async(Address *start, size_t size, int device, Handle mempool) {
  extents[ *start = allocate_on(device, size, 0, 0)].mempool = mempool;
}

size_t bytes_from(Handle mempool) {
  size_t bytes = 0;
  for (const auto &[start, extent] : extents) bytes += extent.mempool == mempool ? extent.size : 0;
  return bytes;
}

// For tests: this thread's next plain allocation fails with one code, and its next pinned one with another.
extern "C" [[gnu::visibility("default")]] int standin_fail_next_allocations(int plain, int pinned) {
  plain_failure = plain;
  pinned_failure = pinned;
  return 0;
}

void allocate(Address *start, size_t size) {
  forbid_during_capture();
  if (plain_failure) throw Error(std::exchange(plain_failure, 0));
  *start = allocate_on(device_of(current_context()), size, 0);
}

void allocate_pinned(Address *start, size_t size, unsigned flags) {
  forbid_during_capture();
  if (pinned_failure) throw Error(std::exchange(pinned_failure, 0));
  *start = allocate_on(on_host, size, flags);
}

void free_allocation(Address start) { wait_and_free(start, false); }
void free_pinned(Address start) { wait_and_free(start, true); }

void free_async(Address start, Handle stream) {
  require_allocation(start, false);
  enqueue(stream, [=] { invoke(remove_allocation, start); });
}

void free_allocations(Handle context) {
  for (auto at = extents.begin(); at != extents.end();) {
    Extent extent = (at++)->second;
    if (extent.context == context) remove_allocation(extent.start);
  }
}

void get_address_range(Address *start, size_t *size, Address address) {
  const Extent *extent = find_extent(address);
  require(extent, not_found);
  if (start) *start = extent->start;
  if (size) *size = extent->size;
}

// As in a real driver, an address inside an allocation silently stands for its start.
void export_allocation(SharedAllocation *shared, Address address) {
  const Extent *extent = find_extent(address);
  require(extent && pieces.count(extent->start) && extent->device != on_host, invalid_value);
  *shared = {getpid(), file(), pieces[extent->start].offset, extent->size};
  pieces[extent->start].is_exported = true;
}

void import_allocation(Address *start, const SharedAllocation *shared) {
  int device = device_of(current_context());
  std::string path = "/proc/" + std::to_string(shared->process) + "/fd/" + std::to_string(shared->file);
  int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(descriptor >= 0, invalid_handle);
  *start = add_allocation(shared->size, device, 0, descriptor, shared->offset);
  close(descriptor);
}

// For tests: from now on that step of mapping a page fails with `code`, or with zero succeeds again.
extern "C" [[gnu::visibility("default")]] int standin_refuse_mapping(int step, int code) {
  return invoke(+[](int step, int code) { refused_step = step, refusal = code; }, step, code);
}

void reserve(Address *start, size_t size, size_t alignment) {
  take_step(reserving);
  require(size > 0 && size % page_size == 0 && (alignment & (alignment - 1)) == 0, invalid_value);
  *start = take_addresses(size, std::max(alignment, page_size));
  reservations[*start] = size;
}

void unreserve(Address start, size_t size) {
  require(reservations.count(start) && reservations[start] == size && !overlaps(start, size), invalid_value);
  reservations.erase(start);
  munmap((void *)start, size);
}

void create_page(Handle *page, size_t size, int device) {
  take_step(creating);
  require(size > 0 && size % page_size == 0, invalid_value);
  Piece piece = take(size, device);
  // Odd, and so never an allocation's address.
  pieces[ *page = 2 * ++last_id + 1] = piece;
}

Handle retain_page(Handle page) {
  ++pieces.at(page).references;
  return page;
}

void release_page(Handle page) {
  require(pieces.count(page), invalid_value);
  let_go(page);
}

// The descriptor is a new opening of the file. Its position tells the page's offset, size and device.
void export_page(int *descriptor, Handle page) {
  require(pieces.count(page) && !pieces[page].imported, invalid_value);
  Piece &piece = pieces[page];
  *descriptor = open(("/proc/self/fd/" + std::to_string(file())).c_str(), O_RDWR | O_CLOEXEC);
  require(*descriptor >= 0, out_of_memory);
  lseek(*descriptor, piece.offset + piece.size / page_size * 16 + (piece.device - on_host), SEEK_SET);
  piece.is_exported = true;
}

void import_page(Handle *page, uintptr_t descriptor) {
  const off_t position = lseek(int(descriptor), 0, SEEK_CUR);
  require(position > 0, invalid_value);
  Piece piece{position / page_size * page_size, position % page_size / 16 * page_size, int(position % 16) + on_host, 1};
  piece.imported = mmap(nullptr, piece.size, PROT_NONE, MAP_SHARED, int(descriptor), piece.offset);
  require(piece.imported != MAP_FAILED, out_of_memory);
  pieces[ *page = 2 * ++last_id + 1] = piece;
}

void map(Address start, size_t size, size_t offset, Handle page) {
  take_step(mapping);
  require(pieces.count(page) && start % page_size == 0 && !overlaps(start, size), invalid_value);
  require(offset == 0 && size == pieces[page].size, not_supported);
  auto after = reservations.upper_bound(start);
  require(after != reservations.begin() && start + size <= std::prev(after)->first + std::prev(after)->second,
          invalid_value);
  if (void *imported = pieces[page].imported)
    require(mremap(imported, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED, out_of_memory);
  else
    place(start, size, PROT_NONE, file(), pieces[page].offset);
  pieces[page].references++;
  extents[start] = {start, size, pieces[page].device, 0, page, ++last_id, 0, 0};
}

void unmap(Address start, size_t size) {
  for (Extent *extent : pages_in(start, size)) {
    let_go(extent->page);
    extents.erase(Address{extent->start});
  }
  close_off(start, size, MAP_FIXED);
}

void set_access(Address start, size_t size, int device) {
  take_step(opening);
  for (Extent *extent : pages_in(start, size)) {
    int can = extent->device == on_host || extent->device == device;
    if (!can && device != on_host) can_access_peer(&can, device, extent->device);
    require(can, invalid_value);
    if (device != on_host) extent->open_to |= 1u << device;
  }
  require(mprotect((void *)start, size, PROT_READ | PROT_WRITE) == 0, out_of_memory);
}

void copy_async(Address to, Address from, size_t size, Handle stream) {
  require_reachable(to, size, stream, true);
  require_reachable(from, size, stream, true);
  enqueue(stream, [=] { std::memmove((void *)to, (void *)from, size); });
}

void copy(Address to, Address from, size_t size) {
  copy_async(to, from, size, 0);
  synchronize_stream(0);
}

void fill_async(Address to, int byte, size_t size, Handle stream) {
  require_reachable(to, size, stream, false);
  enqueue(stream, [=] { std::memset((void *)to, byte, size); });
}

void fill(Address to, int byte, size_t size) {
  fill_async(to, byte, size, 0);
  synchronize_stream(0);
}

}  // namespace standin
