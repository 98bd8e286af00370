// Stands in for AMReX's header of this name, with the calls that gpuarena/amrex.hpp uses.
#pragma once

#include <cstddef>

namespace amrex {

struct ArenaInfo {
  bool device_use_managed_memory = true, device_use_hostalloc = false;
  void SetDeviceMemory() { *this = {false, false}; }
  void SetHostAlloc() { *this = {false, true}; }
};

class Arena {
 public:
  virtual ~Arena() = default;
  virtual void* alloc(std::size_t) = 0;
  virtual void free(void*) = 0;
  virtual std::size_t freeUnused() { return 0; }
  virtual bool hasFreeDeviceMemory(std::size_t) { return true; }
  const ArenaInfo& arenaInfo() const { return arena_info; }

 protected:
  ArenaInfo arena_info;
};

}  // namespace amrex
