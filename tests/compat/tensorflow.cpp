// The adapters for TensorFlow and XLA, with the headers and the library of the wheel.
#include <cstring>
#include <random>

#include "docs/tensorflow/beneath_bfc.h"
#include "docs/tensorflow/top.h"
#include "docs/tensorflow/xla.h"
#include "tensorflow/core/framework/tensor.h"
#include "xla/stream_executor/integrations/tf_allocator_adapter.h"
#include "xla/tsl/framework/bfc_allocator.h"

// TensorFlow's logging has macros of the same names as the harness.
#undef CHECK
#undef CHECK_EQ
#undef CHECK_NE
#undef CHECK_LE
#undef CHECK_GE
using tsl_allocator = tsl::Allocator;
#include "adapters/tensorflow_pool_cases.hpp"

using harness::MiB;

void start_tensorflow() {}

namespace {

/// Blocks of random sizes come and go, and each keeps its bytes.
void churn(tsl::Allocator& allocator) {
  std::mt19937 random(1);
  std::pair<char*, std::size_t> blocks[8] = {};
  for (int call = 0; call < 2000; ++call) {
    const std::size_t slot = random() % 8;
    auto& [ptr, size] = blocks[slot];
    CHECK(!ptr || (ptr[0] == static_cast<char>(slot) && ptr[size - 1] == static_cast<char>(slot)));
    allocator.DeallocateRaw(ptr);
    size = 1 + random() % (call % 2 ? 2 * MiB : 4096);
    CHECK((ptr = static_cast<char*>(allocator.AllocateRaw(64, size))));
    std::memset(ptr, static_cast<char>(slot), size);
  }
  for (const auto& block : blocks) allocator.DeallocateRaw(block.first);
  CHECK_EQ(allocator.GetStats()->bytes_in_use, 0);
}

}  // namespace

CASE(bfc_joins_the_regions_of_the_sub_allocator_and_goes_on_after_exhaustion) {
  setenv("GPUARENA_OPTIONS", "backend=host,limit=64MiB", 1);
  const int device = 0;
  const std::size_t total_bytes = 128 * MiB;
#include "docs/tensorflow/beneath_bfc.inc"
  CHECK(bfc.GetMemoryType() == tsl::AllocatorMemoryType::kDevice);
  churn(bfc);
  void* large = bfc.AllocateRaw(64, 30 * MiB);
  CHECK(large && bfc.GetStats()->pool_bytes <= 64 * MiB);
  const tsl::AllocationAttributes once(false, false, nullptr);
  CHECK(!bfc.AllocateRaw(64, 48 * MiB, once));
  bfc.DeallocateRaw(large);
  // BFC took its memory in regions of 2, 4, 8 MiB and so on. One block spans them all.
  const auto held = static_cast<std::size_t>(bfc.GetStats()->pool_bytes.value());
  CHECK((large = bfc.AllocateRaw(64, held, once)));
  CHECK(bfc.GetStats()->pool_bytes == held);
  std::memset(large, 1, held);
}

CASE(the_process_state_gives_each_device_a_pool_that_holds_tensors) {
#include "docs/tensorflow/top.inc"
  CHECK(is_pooled && !gpuarena::tensorflow_state::install());
  const tsl::TfDeviceId gpu(1), neighbour(0);
  for (const auto id : {gpu, neighbour}) CHECK(tensorflow::GpuIdManager::InsertTfPlatformDeviceIdPair(id, tsl::PlatformDeviceId(0)).ok());
  tensorflow::GPUProcessState* state = tensorflow::GPUProcessState::singleton();
  tsl::Allocator* allocator = state->GetGPUAllocator({}, gpu, 32 * MiB, {neighbour});
  CHECK(allocator && allocator == state->GetGPUAllocator(gpu) && allocator->Name() == "GPU_1_gpuarena");
  CHECK(state->NumGPUAllocators() == 2 && !state->GetGPUAllocator(tsl::TfDeviceId(7)));
  CHECK(!tensorflow::Tensor(allocator, tensorflow::DT_UINT8, {33 << 20}).IsInitialized());
  {
    const tensorflow::Tensor all(allocator, tensorflow::DT_UINT8, {32 << 20});
    CHECK(all.IsInitialized() && all.AllocatedBytes() == 32 * MiB);
  }
  churn(*allocator);
}

CASE(xla_sees_exhaustion_as_a_status_and_goes_on) {
  setenv("GPUARENA_OPTIONS", "backend=host,limit=32MiB", 1);
  const int device = 0;
  stream_executor::Platform* platform = nullptr;
#include "docs/tensorflow/xla.inc"
  CHECK(absl::IsResourceExhausted(adapter.Allocate(device, 33 * MiB, false, 0).status()));
  {
    const auto block = adapter.Allocate(device, 32 * MiB, false, 0);
    CHECK(block.ok() && allocator->GetStats()->bytes_in_use == 32 * MiB);
  }
  CHECK_EQ(allocator->GetStats()->bytes_in_use, 0);
}
