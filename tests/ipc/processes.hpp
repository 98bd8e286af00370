// Child processes that talk to their case, and blocks whose every byte is checked.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include "conformance/backend.hpp"

namespace ipc {

using namespace conformance;

// One end of a pair of sockets.
class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}

  // Both return false once the other process has gone.
  bool try_send(const void *bytes, size_t size) const;
  bool try_receive(void *bytes, size_t size) const;

  template <class T>
  void send(const T &value) const {
    CHECK(try_send(&value, sizeof value));
  }
  template <class T>
  T receive(Here here = {}) const {
    T value{};
    if (!try_receive(&value, sizeof value)) fail(here.file, here.line, "the other process has gone");
    return value;
  }

  void signal() const { send(true); }
  void wait(Here here = {}) const { receive<bool>(here); }

 protected:
  int socket_;
};

// A forked child cannot use its parent's driver, so a case makes its children before anything else.
class Child : public Channel {
 public:
  explicit Child(const std::function<void(const Channel &)> &body);
  Child(const Child &) = delete;
  // Fails unless the child was killed, or ends well.
  ~Child();

  void join(Here here = {});
  void kill();

  pid_t pid;
};

// An exported block, and the seed of its contents.
struct Offer {
  gpuarena_ipc_handle handle;
  size_t size, seed;
};

void write_pattern(void *to, size_t size, size_t seed);
bool has_pattern(const void *at, size_t size, size_t seed);

// Fills `block`, and exports it.
Offer offer(const Pool &pool, void *block, size_t size, size_t seed, Here here = {});
// Imports the block, and checks its size and every byte.
void *accept(const Pool &pool, const Offer &offer, uint32_t flags = 0, Here here = {});
gpuarena_status try_import(const Pool &pool, const gpuarena_ipc_handle &handle, uint32_t flags = 0);

// Returns whether a request for `size` bytes succeeds. Its block is overwritten and freed.
bool can_overwrite(const Pool &pool, size_t size);
// Repeats `holds` for up to ten seconds.
bool eventually(const std::function<bool()> &holds);

size_t open_descriptors();
// Lists this process's sockets for which `get_name` gives a name of gpuarena's.
std::vector<int> sockets_named_by(int (*get_name)(int, sockaddr *, socklen_t *));
// Counts this process's sockets that have a name of gpuarena's: the listener, and the connections that it has accepted.
size_t named_sockets();
bool has_option(const char *option);

void *cuda_function(const char *name);

// Calls a function of CUDA's driver API by name.
template <class... Arguments>
int call_cuda(const char *name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(cuda_function(name))(arguments...);
}

}  // namespace ipc
