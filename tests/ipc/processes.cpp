#include "processes.hpp"

#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

namespace ipc {
namespace {

std::vector<uint64_t> pattern(size_t size, size_t seed) {
  std::vector<uint64_t> words(size / 8 + 1);
  uint64_t word = (seed + 1) * 0xd6e8feb86659fd93;
  for (uint64_t &each : words) each = word += 0x9e3779b97f4a7c15;
  return words;
}

// It returns when the bytes have arrived, whatever context was current on this thread.
void copy(void *to, const void *from, size_t size) {
  if (has_option("backend=host")) return void(std::memcpy(to, from, size));
  Backend::get().synchronize(nullptr);
  CHECK_EQ(call_cuda("cuMemcpy", to, from, size), 0);
  Backend::get().synchronize(nullptr);
}

std::vector<int> descriptors() {
  DIR *listing = opendir("/proc/self/fd");
  CHECK(listing);
  std::vector<int> open;
  while (const dirent *entry = readdir(listing)) {
    if (entry->d_name[0] != '.') open.push_back(std::atoi(entry->d_name));
  }
  closedir(listing);
  return open;
}

}  // namespace

bool Channel::try_send(const void *bytes, size_t size) const {
  return ::send(socket_, bytes, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size);
}

bool Channel::try_receive(void *bytes, size_t size) const {
  return recv(socket_, bytes, size, 0) == static_cast<ssize_t>(size);
}

Child::Child(const std::function<void(const Channel &)> &body) : Channel(-1) {
  int ends[2];
  CHECK_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
  const unsigned seconds_left = alarm(0);
  std::fflush(nullptr);
  pid = fork();
  alarm(seconds_left);
  CHECK(pid >= 0);
  close(ends[pid == 0]);
  socket_ = ends[pid != 0];
  if (pid != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  body(*this);
  _exit(0);
}

Child::~Child() {
  join();
  close(socket_);
}

void Child::join(Here here) {
  int status = 0;
  if (pid != 0) CHECK_EQ(waitpid(pid, &status, 0), pid);
  pid = 0;
  if (status != 0) fail(here.file, here.line, "a child ended with the wait status " + std::to_string(status));
}

void Child::kill() {
  int status = 0;
  CHECK(pid > 0 && ::kill(pid, SIGKILL) == 0 && waitpid(pid, &status, 0) == pid);
  CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  pid = 0;
}

void write_pattern(void *to, size_t size, size_t seed) { copy(to, pattern(size, seed).data(), size); }

bool has_pattern(const void *at, size_t size, size_t seed) {
  std::vector<char> bytes(size);
  copy(bytes.data(), at, size);
  return std::memcmp(bytes.data(), pattern(size, seed).data(), size) == 0;
}

Offer offer(const Pool &pool, void *block, size_t size, size_t seed, Here here) {
  Offer made{{}, size, seed};
  write_pattern(block, size, seed);
  here.ok("export", gpuarena_export(pool, block, &made.handle, nullptr));
  return made;
}

void *accept(const Pool &pool, const Offer &offer, uint32_t flags, Here here) {
  void *block = nullptr;
  size_t size = 0;
  here.ok("import", gpuarena_import(pool, &offer.handle, flags, &block, &size));
  if (size != offer.size || !has_pattern(block, size, offer.seed))
    fail(here.file, here.line, "the import of " + std::to_string(offer.size) + " bytes has other contents");
  return block;
}

gpuarena_status try_import(const Pool &pool, const gpuarena_ipc_handle &handle, uint32_t flags) {
  void *block = &block;
  const gpuarena_status status = gpuarena_import(pool, &handle, flags, &block, nullptr);
  CHECK((status == GPUARENA_OK) == (block != nullptr));
  return status;
}

bool can_overwrite(const Pool &pool, size_t size) {
  void *block = nullptr;
  const gpuarena_status status = gpuarena_allocate(pool, size, nullptr, &block);
  if (status != GPUARENA_OK) return REFUSED(status, OUT_OF_MEMORY, ""), false;
  write_pattern(block, size, SIZE_MAX / 3);
  pool.free(block);
  return true;
}

bool eventually(const std::function<bool()> &holds) {
  for (int attempt = 0; attempt < 1000; ++attempt, usleep(10000)) {
    if (holds()) return true;
  }
  return false;
}

size_t open_descriptors() { return descriptors().size(); }

std::vector<int> sockets_named_by(int (*get_name)(int, sockaddr *, socklen_t *)) {
  std::vector<int> named;
  for (const int descriptor : descriptors()) {
    sockaddr_un name{};
    socklen_t length = sizeof name;
    if (get_name(descriptor, reinterpret_cast<sockaddr *>(&name), &length) == 0 &&
        std::strncmp(name.sun_path + 1, "gpuarena-", 9) == 0)
      named.push_back(descriptor);
  }
  return named;
}

size_t named_sockets() { return sockets_named_by(getsockname).size(); }

bool has_option(const char *option) { return pool_options().find(option) != std::string::npos; }

void *cuda_function(const char *name) {
  static void *const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void *function = driver ? dlsym(driver, name) : nullptr;
  CHECK(function);
  return function;
}

}  // namespace ipc
