// What streams.cpp and captures.cpp share.
#pragma once

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "machine.hpp"

namespace standin {

struct Stream;

// A copy is a clone or an executable. A user object is destroyed with its last holder.
struct Graph {
  std::vector<std::function<void()>> work;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct Capture {
  uint64_t id;
  int mode;
  std::thread::id thread;
  Handle graph;
  // The first began it.
  std::vector<std::shared_ptr<Stream>> streams;
  bool is_spoilt;
};

struct Stream {
  uint64_t id;
  Handle context;
  enum Kind { legacy, blocking, non_blocking } kind;
  Handle green = 0;
  // The first is running. Each runs without the machine's lock.
  std::deque<std::function<void()>> work = {};
  uint64_t finished = 0;
  std::shared_ptr<Capture> capture = nullptr;
};

std::shared_ptr<Stream> find_stream(Handle handle);
void add_to_capture(Capture &capture, std::function<void()> work);
// Fails with `error` if a stream that `chosen` picks is capturing, and spoils each such capture.
void spoil_captures(const std::function<bool(const Stream &)> &chosen, Error error);

}  // namespace standin
