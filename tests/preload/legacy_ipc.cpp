// The driver's legacy IPC calls between processes. The cases named `contract` also hold without the preload.
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "driver.hpp"

using namespace driver;

namespace {

struct Offer {
  CUipcMemHandle handle;
  size_t size;
  int byte;
};

CUipcMemHandle handle_of(CUdeviceptr block) {
  CUipcMemHandle handle;
  CU(cuIpcGetMemHandle(&handle, block));
  return handle;
}

Offer offer(CUdeviceptr block, size_t size, int byte) {
  CU(cuMemsetD8(block, static_cast<unsigned char>(byte), size));
  CU(cuCtxSynchronize());
  return {handle_of(block + size - 1), size, byte};
}

CUresult try_open(CUdeviceptr *block, const CUipcMemHandle &handle) {
  return cuIpcOpenMemHandle(block, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

bool is_filled(CUdeviceptr block, size_t size, int byte) {
  std::vector<unsigned char> bytes(size);
  CU(cuMemcpyDtoH(bytes.data(), block, size));
  return std::memcmp(bytes.data(), bytes.data() + 1, size - 1) == 0 && bytes[0] == byte;
}

CUdeviceptr accept(const Offer &offer) {
  CUdeviceptr block = 0;
  CU(try_open(&block, offer.handle));
  CHECK(is_filled(block, offer.size, offer.byte));
  return block;
}

// A child process that passes each offer to `take`. It must be made before the driver is started.
class Importer {
 public:
  explicit Importer(const std::function<void(const Offer &)> &take) {
    int ends[2];
    CHECK_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    pid_ = fork();
    socket_ = ends[pid_ == 0];
    close(ends[pid_ != 0]);
    if (pid_ != 0) return;
    for (Offer offer; read(socket_, &offer, sizeof offer) == sizeof offer;) {
      start();
      take(offer);
      CHECK_EQ(write(socket_, "", 1), 1);
    }
    _exit(0);
  }

  ~Importer() {
    close(socket_);
    int status = -1;
    waitpid(pid_, &status, 0);
    CHECK_EQ(status, 0);
  }

  // Returns once the child has taken it.
  void give(const Offer &offer) const {
    char reply;
    CHECK_EQ(write(socket_, &offer, sizeof offer), ssize_t{sizeof offer});
    CHECK_EQ(read(socket_, &reply, 1), 1);
  }

 private:
  pid_t pid_;
  int socket_;
};

// Whether a page is mapped there. The driver may put memory of its own at an address that we have given up.
bool is_mapped(CUdeviceptr address) {
  CUmemGenericAllocationHandle page = 0;
  if (UNHOOKED(cuMemRetainAllocationHandle)(&page, reinterpret_cast<void *>(address)) != CUDA_SUCCESS) return false;
  CU(cuMemRelease(page));
  return true;
}

unsigned long long buffer_id(CUdeviceptr block) {
  unsigned long long id = 0;
  CU(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block));
  return id;
}

// Small neighbours, and blocks of several pages, each filled by one side and read by the other.
void exchange_changing_blocks() {
  const Importer importer([](const Offer &offer) {
    const CUdeviceptr block = accept(offer);
    CU(cuMemsetD8(block, static_cast<unsigned char>(offer.byte + 100), offer.size));
    CU(cuCtxSynchronize());
    CU(cuIpcCloseMemHandle(block));
  });
  start();
  for (int round = 0; round < 12; ++round) {
    const size_t size = (size_t{700} << round % 4 * 5) + size_t(round);
    const CUdeviceptr neighbour = allocate(size), block = allocate(size);
    CU(cuMemsetD8(neighbour, 99, size));
    importer.give(offer(block, size, round));
    CHECK(is_filled(block, size, round + 100) && is_filled(neighbour, size, 99));
    for (const CUdeviceptr each : {neighbour, block}) CU(cuMemFree(each));
  }
}

}  // namespace

CASE_WITH(OwnProcess, contract_ipc_shares_a_block_both_ways) { exchange_changing_blocks(); }

CASE(contract_ipc_blocks_are_registered_as_nccl_and_mpi_do) {
  start();
  int version = 0;
  CU(cuDriverGetVersion(&version));
  for (const size_t size : {KiB, 50 * MiB}) {
    const CUdeviceptr block = allocate(size);
    int is_legacy = 0, on = 1;
    CUmemGenericAllocationHandle page = 0;
    CU(cuPointerGetAttribute(&is_legacy, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, block));
    CHECK_EQ(is_legacy, 1);
    CHECK_EQ(cuMemRetainAllocationHandle(&page, reinterpret_cast<void *>(block)), CUDA_ERROR_INVALID_VALUE);
    if (version >= 12010) CU(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
  }
}

CASE_WITH(OwnProcess, pages_ipc_shares_slices_of_a_slab) {
  setenv("GPUARENA_OPTIONS", "pages=slabs", 1);
  exchange_changing_blocks();
}

CASE(pages_ipc_handles_and_ids_last_as_long_as_their_block) {
  start();
  std::vector<std::string> handles;
  std::vector<unsigned long long> ids;
  const auto bytes = [](const CUipcMemHandle &handle) { return std::string(handle.reserved, sizeof handle); };
  const CUdeviceptr first = allocate(4 * MiB);
  for (int round = 0; round < 3; ++round) {
    handles.push_back(bytes(handle_of(first)));
    ids.push_back(buffer_id(first));
    CHECK(bytes(handle_of(first + MiB)) == handles.back() && buffer_id(first + MiB) == ids.back());
    CHECK(std::count(handles.begin(), handles.end(), handles.back()) == 1);
    CHECK(std::count(ids.begin(), ids.end(), ids.back()) == 1);
    // The preload does not see the later frees, as it would not see those of linked code.
    round ? OK(gpuarena_deallocate_idle(pool_of(first), reinterpret_cast<void *>(first))) : CU(cuMemFree(first));
    CHECK_EQ(allocate(4 * MiB), first);
  }
}

CASE_WITH(OwnProcess, pages_ipc_imports_are_counted_and_described_and_may_be_closed_late) {
  CUdeviceptr opened = 0;
  const Importer importer([&](const Offer &offer) {
    if (opened) {
      CUdeviceptr stale = 0;
      CU(cuIpcCloseMemHandle(opened));
      CHECK_EQ(try_open(&stale, offer.handle), CUDA_ERROR_INVALID_HANDLE);
      CHECK_NE(cuIpcCloseMemHandle(opened), CUDA_SUCCESS);
      return;
    }
    opened = accept(offer);
    CHECK_EQ(accept(offer), opened);
    CUdeviceptr base = 0;
    size_t size = 0;
    CU(cuMemGetAddressRange(&base, &size, opened + offer.size - 1));
    CHECK(base == opened && size == offer.size);
    CHECK_EQ(cuIpcCloseMemHandle(opened + 512), CUDA_ERROR_INVALID_VALUE);
    CU(cuIpcCloseMemHandle(opened));
    CHECK(is_filled(opened, offer.size, offer.byte));
  });
  start_with("limit=64MiB");
  allocate(2 * MiB);
  const CUdeviceptr block = allocate(41 * MiB);
  const Offer given = offer(block, 41 * MiB, 3);
  importer.give(given);
  CU(cuMemFree(block));
  allocate(50 * MiB);
  importer.give(given);
}

CASE_WITH(OwnProcess, pages_ipc_handles_are_refused_by_the_driver_and_when_damaged) {
  const Importer importer([](const Offer &offer) {
    CUdeviceptr block = 0;
    CHECK_NE(UNHOOKED(cuIpcOpenMemHandle_v2)(&block, offer.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), CUDA_SUCCESS);
    CUipcMemHandle damaged = offer.handle;
    damaged.reserved[offer.byte] ^= 1;
    CHECK_NE(try_open(&block, damaged), CUDA_SUCCESS);
    CU(cuIpcCloseMemHandle(accept(offer)));
  });
  start();
  // The exporter also has a handle of the driver's, which the driver must not take ours for.
  CUdeviceptr drivers = 0;
  CU(UNHOOKED(cuMemAlloc_v2)(&drivers, 2 * MiB));
  handle_of(drivers);
  for (int byte = 0; byte < 64; ++byte) importer.give(offer(allocate(KiB), KiB, byte));
}

CASE_WITH(OwnProcess, pages_ipc_calls_spoil_no_capture_and_imports_go_with_their_context) {
  const Importer importer([](const Offer &offer) {
    const CUstream stream = make_stream();
    CUdeviceptr block = accept(offer);
    CUgraph graph = nullptr;
    CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    CU(cuIpcCloseMemHandle(block));
    CU(try_open(&block, offer.handle));
    CU(cuIpcCloseMemHandle(block));
    CU(cuStreamEndCapture(stream, &graph));
    block = accept(offer);
    CHECK(is_mapped(block));
    CU(cuDevicePrimaryCtxReset(0));
    start();
    CHECK(!is_mapped(block));
    accept(offer);
  });
  start();
  importer.give(offer(allocate(KiB), KiB, 1));
}

CASE(pooling_lets_ucx_watch_the_drivers_own_calls_which_pools_make) {
  start();
  const auto find = reinterpret_cast<void (*)(const char *, void **)>(
      dlsym(dlopen("standin/ucx/libucm.so.0", RTLD_NOW), "ucm_find"));
  void *const driver = dlopen("libcuda.so.1", RTLD_NOW), *found = nullptr;
  for (const char *name : {"cuMemAlloc_v2", "cuMemFree_v2", "cuMemMap"}) {
    find(name, &found);
    CHECK(found == glibc_dlsym(driver, name) && found != dlsym(driver, name));
  }
}

CASE(pages_tell_ucx_of_the_free_of_an_exported_block) {
  start();
  const auto *unmapped = static_cast<size_t *>(dlsym(dlopen("standin/ucx/libucm.so.0", RTLD_NOW), "ucm_last_unmapped"));
  const CUdeviceptr exported = allocate(3000), other = allocate(3000);
  CHECK(unmapped);
  handle_of(exported);
  for (const CUdeviceptr block : {exported, other}) CU(cuMemFree(block));
  CHECK(unmapped[0] == exported && unmapped[1] == 3000);

  const auto linked = reinterpret_cast<CUdeviceptr>(allocate_linked(5000));
  handle_of(linked);
  OK(gpuarena_deallocate(pool_of(linked), reinterpret_cast<void *>(linked), nullptr));
  CHECK(unmapped[0] == linked && unmapped[1] == 5000);
}

CASE_WITH(OwnProcess, pages_ipc_shares_the_default_pool_of_a_program_that_makes_no_plain_allocation) {
  const Importer importer([](const Offer &offer) { CU(cuIpcCloseMemHandle(accept(offer))); });
  const CUcontext context = start();
  const auto block = reinterpret_cast<CUdeviceptr>(allocate_linked(5 * MiB));
  // MPI may ask on a thread that has no context.
  size_t size = 0;
  CU(cuCtxSetCurrent(nullptr));
  CU(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, block));
  CHECK_EQ(size, 5 * MiB);
  CU(cuCtxSetCurrent(context));
  importer.give(offer(block, size, 1));
}

CASE(pages_of_an_import_that_was_closed_in_a_capture_go_when_memory_is_short) {
  start();
  const CUstream stream = make_stream();
  CUdeviceptr imported = 0, refused = 0;
  CUgraph graph = nullptr;
  CU(try_open(&imported, handle_of(allocate(KiB))));
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  CU(cuIpcCloseMemHandle(imported));
  CU(cuStreamEndCapture(stream, &graph));
  CHECK(is_mapped(imported));
  CHECK_EQ(cuMemAlloc(&refused, size_t{1} << 50), CUDA_ERROR_OUT_OF_MEMORY);
  CHECK(!is_mapped(imported));
}
