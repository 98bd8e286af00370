// Renders a scene whose textures are twice the pool's limit, and the same scene with no limit. Each texture object is
// made once, and stays valid while its pixels go to the host and come back.
#include <algorithm>
#include <cstdio>

#include "scene.cuh"

namespace {

using gpuarena::MiB;
using renderer::check, renderer::require;
using Device = gpuarena::cycles_device<device_memory>;
using Scene = renderer::Scene<Device>;

// The two take turns, so that both meet the same clock speeds.
void compare(const char* when, Scene& unlimited, Scene& limited) {
  const std::vector<std::uint32_t> expected = unlimited.picture();
  require(std::count(expected.begin(), expected.end(), 0u) == 0, "the picture has holes");
  require(limited.picture() == expected, "the pictures differ");
  std::vector<float> times[2];
  for (int turn = 0; turn < 22; ++turn) times[turn % 2].push_back((turn % 2 ? limited : unlimited).render());
  for (std::vector<float>& some : times) std::sort(some.begin(), some.end());
  const float plain = times[0][5], ours = times[1][5];
  std::printf("%s: the same picture, with %zu MiB on the host, in %.3f ms against %.3f ms with no limit (%+.1f%%)\n", when,
              std::size_t(limited.stats().on_host_bytes / MiB), ours, plain, 100 * (ours / plain - 1));
}

}  // namespace

int main() try {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    std::puts("This example needs a GPU.");
    return 77;
  }
  check(cudaFree(nullptr));
  Device whole({}, gpuarena::cuda_copy), small(gpuarena::options().limit(256 * MiB), gpuarena::cuda_copy);
  Scene unlimited(whole), limited(small);
  require(limited.stats().spills > 0 && limited.stats().evictions > 0, "nothing had to leave the device");
  compare("textures of twice the limit", unlimited, limited);

  unlimited.remove_every_second_texture();
  limited.remove_every_second_texture();
  std::printf("freed half of them, and promoted %zu MiB\n", limited.promote() / MiB);
  require(limited.stats().on_host_bytes == 0, "some textures stayed on the host");
  compare("after promotion", unlimited, limited);
} catch (const std::exception& failure) {
  std::printf("failed: %s\n", failure.what());
  return 1;
}
