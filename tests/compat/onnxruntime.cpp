// The ONNX Runtime allocator under real sessions. This build has only the CPU's provider, and the host backend
// stands for the CPU.
#include <onnxruntime_cxx_api.h>

#include "adapters/throws.hpp"
#include "docs/hosts/onnx_runtime.h"

using harness::MiB;

namespace {

// Fields of a protocol buffer, with values and lengths under 128.
std::string number(int field, int value) { return {static_cast<char>(field << 3), static_cast<char>(value)}; }
std::string bytes(int field, const std::string& value) {
  return std::string{static_cast<char>(field << 3 | 2), static_cast<char>(value.size())} + value;
}

/// y = (x + x) * x, for floats of any shape.
std::string model() {
  const auto node = [](const char* kind, const char* left, const char* result) {
    return bytes(1, bytes(1, left) + bytes(1, "x") + bytes(2, result) + bytes(4, kind));
  };
  const auto floats = [](const char* name) { return bytes(1, name) + bytes(2, bytes(1, number(1, 1))); };
  const std::string graph = node("Add", "x", "t") + node("Mul", "t", "y") + bytes(2, "g") + bytes(11, floats("x")) + bytes(12, floats("y"));
  return number(1, 8) + bytes(7, graph) + bytes(8, number(2, 13));
}

Ort::Value run(Ort::Session& session, std::size_t size) {
  std::vector<float> threes(size / sizeof(float), 3);
  const auto count = static_cast<std::int64_t>(threes.size());
  const auto where = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor(where, threes.data(), threes.size(), &count, 1);
  const char *x = "x", *y = "y";
  Ort::Value output = std::move(session.Run({}, &x, &input, 1, &y, 1).at(0));
  CHECK(output.GetTensorData<float>()[0] == 18 && output.GetTensorData<float>()[count - 1] == 18);
  return output;
}

}  // namespace

CASE(the_page_serves_sessions_which_see_exhaustion_and_go_on) {
  setenv("GPUARENA_OPTIONS", "backend=host,limit=64MiB", 1);
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  Ort::SessionOptions settings;
#include "docs/hosts/onnx_runtime.inc"
  const gpuarena::pool& pool = allocator.get_pool();
  {
    const std::string file = model();
    Ort::Session first(env, file.data(), file.size(), settings), second(env, file.data(), file.size(), settings);
    for (std::size_t pass = 1; pass <= 40; ++pass) {
      const std::size_t size = pass * MiB / 2;
      CHECK_EQ(pool.block_info(run(pass % 2 ? first : second, size).GetTensorRawData()).size, size);
    }
    CHECK_THROWS(Ort::Exception, "limit", run(first, 40 * MiB));
    const Ort::Value output = run(first, 30 * MiB);
#if ORT_API_VERSION >= 23
    const Ort::Allocator seen(first, allocator.Info(&allocator));
    CHECK(seen.GetStats().GetValue("InUse") == std::to_string(30 * MiB));
#endif
  }
  CHECK_EQ(pool.stats().live_blocks, 0u);
}
