// NCCL on one rank, with registered buffers and in a captured graph. It loads NCCL by name, so it needs no header.
//
//     cluster_nccl plain|OPTIONS
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include "blocks.hpp"

using namespace cluster;

namespace {

constexpr int nccl_int = 2, nccl_sum = 0, symmetric_window = 1, first_with_windows = 22700;

void *library = nullptr, *comm = nullptr;
cudaStream_t stream;

template <class... Arguments>
int nccl(const char *name, Arguments... arguments) {
  void *function = dlsym(library, name);
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

// It finds the driver's functions as NCCL does.
template <class... Arguments>
int driver(const char *name, Arguments... arguments) {
  void *function = nullptr;
  MUST(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

// On one rank NCCL never shares a registered buffer, so this makes the driver calls by which it would. From 2.30.3 on,
// ncclCommRegister fails unless the first of them succeed.
void share_as_nccl_would(int *block, size_t count) {
  int is_legacy = 0;
  MUST(driver("cuPointerGetAttribute", &is_legacy, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, block));
  cudaIpcMemHandle_t handle;
  if (is_legacy) return MUST(cudaIpcGetMemHandle(&handle, block));
  for (auto at = reinterpret_cast<CUdeviceptr>(block); at < reinterpret_cast<CUdeviceptr>(block + count);) {
    CUdeviceptr base = 0;
    size_t size = 0, granularity = 0;
    CUmemGenericAllocationHandle page;
    CUmemAllocationProp properties{};
    int descriptor = -1;
    MUST(driver("cuMemGetAddressRange", &base, &size, at));
    MUST(driver("cuMemRetainAllocationHandle", &page, at));
    MUST(driver("cuMemGetAllocationPropertiesFromHandle", &properties, page));
    MUST(driver("cuMemGetAllocationGranularity", &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    MUST(base % granularity + size % granularity);
    MUST(driver("cuMemExportToShareableHandle", &descriptor, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ull));
    MUST(close(descriptor));
    MUST(driver("cuMemRelease", page));
    at = base + size;
  }
}

// On one rank a reduction is a copy, while a send to the rank itself runs one of NCCL's kernels.
void queue_relay(int *from, int *through, int *to, size_t count) {
  MUST(nccl("ncclAllReduce", from, through, count, nccl_int, nccl_sum, comm, stream));
  MUST(nccl("ncclGroupStart"));
  MUST(nccl("ncclSend", through, count, nccl_int, 0, comm, stream));
  MUST(nccl("ncclRecv", to, count, nccl_int, 0, comm, stream));
  MUST(nccl("ncclGroupEnd"));
}

void with_registered_buffers(const Blocks &blocks, size_t count, unsigned seed) {
  int *buffers[3];
  void *registrations[3];
  for (int i = 0; i < 3; ++i) {
    buffers[i] = blocks.allocate(count, stream);
    MUST(nccl("ncclCommRegister", comm, buffers[i], count * sizeof(int), &registrations[i]));
    MUST(registrations[i] == nullptr);
  }
  share_as_nccl_would(buffers[0], count);
  blocks.write(buffers[0], count, seed);
  queue_relay(buffers[0], buffers[1], buffers[2], count);
  MUST(cudaStreamSynchronize(stream));
  MUST(blocks.wrong_words(buffers[2], count, seed));
  for (int i = 0; i < 3; ++i) {
    MUST(nccl("ncclCommDeregister", comm, registrations[i]));
    blocks.free(buffers[i], stream);
  }
}

// A pool allocates and frees the middle buffer inside the capture, where cudaMalloc may not be called.
void in_a_graph(const Blocks &blocks, size_t count, unsigned seed) {
  int *from = blocks.allocate(count, stream), *to = blocks.allocate(count, stream);
  int *through = blocks.is_pooled() ? nullptr : blocks.allocate(count);
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  if (blocks.is_pooled()) through = blocks.allocate(count, stream);
  queue_relay(from, through, to, count);
  if (blocks.is_pooled()) blocks.free(std::exchange(through, nullptr), stream);
  MUST(cudaStreamEndCapture(stream, &graph));
  MUST(cudaGraphInstantiate(&executable, graph));
  for (unsigned launch = 0; launch < 3; ++launch) {
    int *bystander = blocks.allocate(count, stream);
    blocks.write(bystander, count, ~seed);
    blocks.write(from, count, seed + launch);
    MUST(cudaGraphLaunch(executable, stream));
    MUST(cudaStreamSynchronize(stream));
    MUST(blocks.wrong_words(to, count, seed + launch) + blocks.wrong_words(bystander, count, ~seed));
    blocks.free(bystander, stream);
  }
  MUST(cudaGraphExecDestroy(executable));
  MUST(cudaGraphDestroy(graph));
  for (int *block : {from, to, through}) blocks.free(block, stream);
}

void with_a_window(const Blocks &blocks, size_t count) {
  int *from = blocks.allocate(count, stream), *to = blocks.allocate(count, stream);
  void *window = nullptr;
  MUST(nccl("ncclCommWindowRegister", comm, from, count * sizeof(int), &window, symmetric_window));
  MUST(window == nullptr);
  blocks.write(from, count, 7);
  MUST(nccl("ncclAllReduce", from, to, count, nccl_int, nccl_sum, comm, stream));
  MUST(cudaStreamSynchronize(stream));
  MUST(blocks.wrong_words(to, count, 7));
  MUST(nccl("ncclCommWindowDeregister", comm, window));
  for (int *block : {from, to}) blocks.free(block, stream);
}

}  // namespace

int main(int argc, char **argv) {
  if (argc != 2) return std::puts("Usage: cluster_nccl plain|OPTIONS"), 2;
  if (!has_gpu() || !(library = dlopen("libnccl.so.2", RTLD_NOW))) return std::puts("no GPU, or no NCCL"), skipped;
  const Blocks blocks(argv[1]);
  int version = 0, device = 0;
  MUST(nccl("ncclGetVersion", &version));
  MUST(cudaStreamCreate(&stream));
  MUST(nccl("ncclCommInitAll", &comm, 1, &device));

  unsigned seed = 0;
  for (int pass = 0; pass < 3; ++pass, blocks.trim()) {
    for (const size_t count : {size_t{1}, size_t{5000}, MiB / 2, 3 * MiB + 1, 8 * MiB}) {
      with_registered_buffers(blocks, count, seed += 10);
      in_a_graph(blocks, count, seed += 10);
    }
  }
  std::printf("NCCL %d: registered buffers and graphs gave right results\n", version);
  if (version >= first_with_windows && blocks.is_in_pages()) {
    for (const size_t count : {MiB / 2, 4 * MiB}) with_a_window(blocks, count);
    std::puts("so did windows");
  }
  MUST(nccl("ncclCommDestroy", comm));
}
