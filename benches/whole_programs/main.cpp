// whole_program PROGRAM ALLOCATOR: runs the program once for each line of input. whole_programs.py has the protocol.
#include <iostream>
#include <map>

#include "../loops.hpp"
#include "gpu/kernels.hpp"
#include "programs.hpp"

// The kernels that verify blocks come from the tests, and report through these.
void harness::fail(const char *file, int line, const std::string &what) {
  std::cerr << file << ':' << line << ": " << what << std::endl;
  std::_Exit(1);
}

void harness::skip(const std::string &why) {
  std::cerr << "skipped: " << why << std::endl;
  std::_Exit(77);
}

int main(int argc, char **argv) {
  using namespace bench;
  const std::map<std::string, decltype(&o2_frames)> programs = {{"o2", o2_frames}, {"render", cycles_render}, {"sort", thrust_sorts}};
  if (argc != 3 || programs.count(argv[1]) == 0) {
    std::cerr << "Usage: whole_program o2|render|sort ALLOCATOR\n";
    return 2;
  }
  gpu::require_gpu();
  Run run;
  for (size_t limit = 0, last = 0; std::cin >> limit; last = limit) {
    try {
      if (limit != last) run = nullptr;
      const Stopwatch watch;
      if (!run) run = programs.at(argv[1])(argv[2], limit * MiB);
      const uint64_t digest = run();
      std::cout << "done " << watch.seconds() * 1e3 << ' ' << digest << std::endl;
    } catch (const std::exception &error) {
      run = nullptr;
      std::cout << "failed " << error.what() << std::endl;
    }
  }
}
