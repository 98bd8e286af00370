// Plain copies between two devices that are not peers. They need the stand-in, whose devices 0 and 3 cannot be peers.
#include "driver.hpp"

using namespace driver;

namespace {

constexpr size_t size = 4 * MiB;

struct Ends {
  CUdeviceptr from, to;
};

// Runs `check` on a block of sevens and a block of zeros on another device, with each of three devices current.
void across_devices(const std::function<CUdeviceptr()> &make_target, const std::function<void(Ends)> &check) {
  for (const int device : {0, 3, 1}) {
    const CUcontext first = start(0);
    const CUdeviceptr from = allocate(size);
    CU(cuMemsetD8(from, 7, size));
    const CUcontext last = start(3);
    const CUdeviceptr to = make_target();
    CU(cuMemsetD8(to, 0, size));
    start(device);
    check({from, to});
    for (const CUcontext context : {first, last}) {
      CU(cuCtxSetCurrent(context));
      CU(cuMemFree(context == first ? from : to));
    }
  }
}

void across_devices(const std::function<void(Ends)> &check) {
  across_devices([] { return allocate(size); }, check);
}

// The stand-in's memory is the host's.
int peek(CUdeviceptr address) { return *reinterpret_cast<unsigned char *>(address); }

}  // namespace

CASE(contract_a_plain_copy_works_between_devices_that_are_no_peers) {
  across_devices([](Ends ends) {
    CU(cuMemcpy(ends.to, ends.from + 5, 10));
    CU(cuMemcpyDtoD(ends.to + size - 10, ends.from, 10));
    CHECK(peek(ends.to + 9) == 7 && peek(ends.to + 10) == 0 && peek(ends.to + size - 1) == 7);
  });
}

CASE(contract_a_copy_between_devices_keeps_its_streams_order) {
  across_devices([](Ends ends) {
    const CUstream stream = make_stream();
    {
      const SlowWork work(stream, 10'000);
      CU(cuMemcpyAsync(ends.to, ends.from, 1, stream));
      CU(cuMemcpyDtoDAsync(ends.to + 1, ends.from, 1, stream));
      CHECK(!work.is_done() && peek(ends.to) == 0 && peek(ends.to + 1) == 0);
    }
    CU(cuStreamSynchronize(stream));
    CHECK(peek(ends.to) == 7 && peek(ends.to + 1) == 7);
  });
}

CASE(contract_rows_and_boxes_are_copied_between_devices) {
  across_devices([](Ends ends) {
    const auto describe = [&](auto copy) {
      copy.srcMemoryType = CU_MEMORYTYPE_DEVICE, copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
      copy.srcDevice = ends.from, copy.dstDevice = ends.to, copy.srcPitch = 512, copy.dstPitch = 1024;
      copy.dstXInBytes = 3, copy.dstY = 1, copy.WidthInBytes = 4, copy.Height = 2;
      return copy;
    };
    const CUDA_MEMCPY2D rows = describe(CUDA_MEMCPY2D{});
    CUDA_MEMCPY3D box = describe(CUDA_MEMCPY3D{});
    box.dstZ = 1, box.srcHeight = box.dstHeight = 4, box.Depth = 2;
    CU(cuMemcpy2D(&rows));
    CU(cuMemcpy3DAsync(&box, nullptr));
    CU(cuCtxSynchronize());
    for (size_t at = 0; at < 16 * KiB; ++at) {
      const size_t x = at % 1024, y = at / 1024 % 4, z = at / 4096;
      CHECK_EQ(peek(ends.to + at), x >= 3 && x < 7 && y >= 1 && y < 3 && z < 3 ? 7 : 0);
    }
  });
}

CASE(pages_are_copied_to_the_drivers_blocks_on_another_device_though_its_own_copy_refuses) {
  const auto drivers_block = [] {
    CUdeviceptr block = 0;
    CU(UNHOOKED(cuMemAlloc_v2)(&block, size));
    return block;
  };
  across_devices(drivers_block, [](Ends ends) {
    CUdevice device = 0;
    CU(cuCtxGetDevice(&device));
    if (device != 0) CHECK_EQ(UNHOOKED(cuMemcpy)(ends.to, ends.from, 1), CUDA_ERROR_INVALID_VALUE);
    CU(cuMemcpy(ends.to, ends.from, 1));
    CU(cuMemcpy(ends.from, ends.to + 1, 1));
    CHECK(peek(ends.to) == 7 && peek(ends.from) == 0);
  });
}
