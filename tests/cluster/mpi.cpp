// Two ranks exchange device blocks of changing sizes, which are freed and reused between messages.
//
//     cluster_mpi plain|default|OPTIONS ROUNDS
#include <mpi.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>

#include "blocks.hpp"

using namespace cluster;

namespace {

constexpr size_t most_words = 24 * MiB / sizeof(int), kept_blocks = 6;

// Half of the messages span several pages. The others are spread over every power of two.
size_t random_count(std::mt19937 &random) {
  const double share = std::uniform_real_distribution<>()(random);
  return 1 + static_cast<size_t>(random() % 2 ? share * most_words : std::pow(most_words, share));
}

// The thread starts at the first export, so it shows that MPI has used IPC on a pooled block.
bool has_exported() {
  for (const auto &thread : std::filesystem::directory_iterator("/proc/self/task")) {
    if (std::string name; std::ifstream(thread.path() / "comm") >> name && name == "gpuarena-ipc") return true;
  }
  return false;
}

}  // namespace

int main(int argc, char **argv) {
  if (argc != 3) return std::puts("Usage: cluster_mpi plain|default|OPTIONS ROUNDS"), 2;
  const std::string source = argv[1];
  if (source.find("backend=host") == std::string::npos && !has_gpu()) return skipped;
  int rank = 0;
  MUST(MPI_Init(&argc, &argv));
  MUST(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  const int other = 1 - rank;
  const unsigned rounds = static_cast<unsigned>(std::atoi(argv[2]));
  const Blocks blocks(source);

  std::mt19937 shared(1), own(2 + rank);
  std::vector<int *> kept(kept_blocks);
  unsigned long wrong_messages = 0, bytes = 0, views = 0;
  double seconds = 0;
  for (unsigned round = 0; round < rounds; ++round) {
    // Every third message starts inside its block.
    const size_t count = random_count(shared), lead = round % 3 ? 0 : shared() % (count + 1) / 2;
    int *out = blocks.allocate(lead + count), *in = blocks.allocate(lead + count);
    blocks.write(out + lead, count, 2 * round + rank);
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    seconds -= MPI_Wtime();
    const int words = static_cast<int>(count);
    MUST(MPI_Sendrecv(out + lead, words, MPI_INT, other, 0, in + lead, words, MPI_INT, other, 0, MPI_COMM_WORLD,
                      MPI_STATUS_IGNORE));
    seconds += MPI_Wtime();
    if (const size_t wrong = blocks.wrong_words(in + lead, count, 2 * round + other); wrong && wrong_messages++ < 3)
      std::printf("rank %d, round %u: %zu of %zu words are wrong\n", rank, round, wrong, count);
    bytes += count * sizeof(int);
    views = std::max<unsigned long>(views, blocks.views());

    // Some blocks outlive their message, so that later ones meet holes.
    blocks.free(std::exchange(kept[own() % kept_blocks], round % 2 ? out : in));
    blocks.free(round % 2 ? in : out);
    if (round % 50 != 49) continue;
    blocks.trim();
    if (rank == 0) std::printf("%u rounds\n", round + 1), std::fflush(stdout);
  }
  for (int *block : kept) blocks.free(block);
  MUST(MPI_Allreduce(MPI_IN_PLACE, &wrong_messages, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD));
  if (rank == 0)
    std::printf("%lu of %u messages wrong; %lu MiB each way in %.2f s; up to %lu views; %s by gpuarena\n",
                wrong_messages, 2 * rounds, bytes / MiB, seconds, views, has_exported() ? "exported" : "not exported");
  MUST(MPI_Finalize());
  return wrong_messages != 0;
}
