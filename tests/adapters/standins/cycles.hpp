// Stands in for a GPU device class of Blender Cycles, in the shapes of 4.3 and of 5.2. It has their signatures, their
// access rules and their order of calls. Its own policy is only: the device if it has room, else an error.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "harness/cases.hpp"

namespace cycles {

/// The including file says how to copy to and from a device.
void copy(void* to, const void* from, std::size_t size);

enum DeviceType { DEVICE_CUDA, DEVICE_HIP };
struct DeviceInfo {
  DeviceType type = DEVICE_CUDA;
  int num = 0;
};
struct Profiler {};
struct Stats {
  std::size_t used = 0;
  void mem_alloc(std::size_t size) { used += size; }
  void mem_free(std::size_t size) { used -= size; }
};

/// Host copies that have been allocated and not freed.
inline int host_copies = 0;
inline void* new_host_copy(std::size_t size) { return ++host_copies, std::calloc(size, 1); }
inline void delete_host_copy(void* pointer) { host_copies -= pointer != nullptr, std::free(pointer); }

class Device {
 public:
  Device(const DeviceInfo& about, Stats& counts) : info(about), stats(counts) {
    if (about.num < 0) error = "no such device";
  }
  virtual ~Device() noexcept(false) {}
  bool have_error() { return !error.empty(); }
  virtual void set_error(const std::string& message) { error = have_error() ? error : message; }
  virtual bool check_peer_access(Device* peer) { return peer != this; }

  DeviceInfo info;
  Stats& stats;
  std::string error;
};

template <class Type>
struct buffer {
  std::size_t memory_size() { return data_width * data_height; }
  bool is_resident(Device* on) const { return device == on; }

  Device* device;
  Type type;
  std::size_t data_width, data_height, device_size = 0;
  std::uint64_t device_pointer = 0;
  void *host_pointer = nullptr, *shared_pointer = nullptr;
  int shared_counter = 0;
};

struct v4_3 {
  enum MemoryType { MEM_READ_WRITE, MEM_DEVICE_ONLY, MEM_GLOBAL, MEM_TEXTURE };
  static constexpr MemoryType texture = MEM_TEXTURE;
  struct Mem {
    bool use_mapped_host = false;
  };

  struct memory : buffer<MemoryType> {
    const char* name = "sky";

   protected:
    void* host_alloc(std::size_t size) { return new_host_copy(size); }
    void host_free() { delete_host_copy(host_pointer), host_pointer = nullptr; }
  };

  struct device : Device {
    using Device::Device;
    memory& table() { return texture_info; }
    memory texture_info{{this, MEM_GLOBAL, 64, 1}};
  };
};

struct v5_2 {
  enum MemoryType { MEM_READ_WRITE, MEM_DEVICE_ONLY, MEM_GLOBAL, MEM_IMAGE_TEXTURE };
  static constexpr MemoryType texture = MEM_IMAGE_TEXTURE;
  struct Mem {};

  struct memory : buffer<MemoryType> {
    std::string log_name() const { return "sky"; }

   protected:
    void* host_alloc(std::size_t size) { return new_host_copy(size); }
  };

  struct device : Device {
    using Device::Device;
    memory& table() { return image_info; }
    bool is_shared(memory& mem) {
      return mem.shared_pointer && shared_to_device_pointer(mem.shared_pointer) == reinterpret_cast<void*>(mem.device_pointer);
    }
    virtual void* shared_to_device_pointer(const void*) { return set_error("the driver does not know this pointer"), nullptr; }
    memory image_info{{this, MEM_GLOBAL, 64, 1}};

   protected:
    virtual void host_free(MemoryType, void* pointer, std::size_t) { delete_host_copy(pointer); }
  };
};

template <class Version>
class GPUDevice : public Version::device {
  using memory = typename Version::memory;

 public:
  /// Like OptiX's, the constructor allocates, and the destructor frees that and the table.
  GPUDevice(const DeviceInfo& about, Stats& counts, Profiler&, bool) : Version::device(about, counts) { generic_alloc(parameters); }
  ~GPUDevice() override {
    generic_free(parameters);
    generic_free(this->table());
  }

  void mem_alloc(memory& mem, std::size_t pitch_padding = 0) { generic_alloc(mem, pitch_padding); }
  void mem_free(memory& mem) { generic_free(mem); }
  virtual void mem_copy_to(memory& mem) {
    if (!mem.device_pointer && !generic_alloc(mem)) return;
    if (mem.data_height > 1) return upload(mem);
    generic_copy_to(mem);
  }
  virtual void get_device_memory_info(std::size_t& total, std::size_t& free) { total = free = SIZE_MAX; }

  bool is_mapped_host(memory& mem) {
    if constexpr (std::is_same_v<Version, v4_3>) {
      return device_mem_map.at(&mem).use_mapped_host;
    } else {
      return this->is_shared(mem);
    }
  }
  std::size_t entries() const { return device_mem_map.size(); }

  memory parameters{{this, Version::MEM_DEVICE_ONLY, 64, 1}};

 protected:
  using Mem = typename Version::Mem;
  using MemMap = std::map<memory*, Mem>;

  virtual Mem* generic_alloc(memory& mem, std::size_t pitch_padding = 0) {
    const std::size_t size = mem.memory_size() + pitch_padding;
    std::size_t total = 0, free = 0;
    void* pointer = nullptr;
    get_device_memory_info(total, free);
    if (size > free || !alloc_device(pointer, size)) return this->set_error("Cycles' own policy found no room"), nullptr;
    mem.device_pointer = reinterpret_cast<std::uint64_t>(pointer);
    this->stats.mem_alloc(mem.device_size = size);
    return &device_mem_map[&mem];
  }

  virtual void generic_free(memory& mem) {
    if (!mem.device_pointer) return;
    free_device(reinterpret_cast<void*>(mem.device_pointer));
    this->stats.mem_free(mem.device_size);
    mem.device_pointer = mem.device_size = 0;
    CHECK_EQ(device_mem_map.erase(&mem), 1u);
  }

  virtual void generic_copy_to(memory& mem) { upload(mem); }

  /// The driver's only block is `drivers_block_`, and freeing anything else through it is a fault.
  virtual bool alloc_device(void*& pointer, std::size_t) { return pointer = &drivers_block_, true; }
  virtual void free_device(void* pointer) { CHECK(pointer == &drivers_block_); }

  bool can_map_host = true;
  MemMap device_mem_map;
  std::mutex device_mem_map_mutex;

 private:
  static void upload(memory& mem) {
    void* pointer = reinterpret_cast<void*>(mem.device_pointer);
    if (mem.host_pointer && mem.host_pointer != pointer) copy(pointer, mem.host_pointer, mem.memory_size());
  }

  char drivers_block_ = 0;
};

}  // namespace cycles
