// Runs each allocator in a process of its own: none inherits another's memory or driver state, one that
// crashes or hangs loses only its own figures, and PyTorch can be started in both of its modes.
#include <dlfcn.h>
#include <getopt.h>
#include <gpuarena/gpuarena.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

#include "loops.hpp"
#include "platforms.hpp"
#include "report.hpp"

namespace bench {
namespace {

constexpr int skipped = 77;

const char usage[] = R"(Usage: gpuarena_bench [OPTION]...
Measures gpuarena beside other allocators on GPU 0. A LIST is separated by commas.

  --traces PATH        a log in RMM's CSV format, or a folder of them
  --workloads LIST     pair-4k, pair-64m, churn-1k, churn-100k, replay, rmm-replay, torch-replay, random,
                       threads, one-stream, producer, kernels, in-turn, million, cold-1g, cold-400, reserve,
                       room, tight, passes; and three long ones, which run only when named, on the default stream:
                         fullest   the tightest limit at which each trace completes
                         slabs     the same with pages=slabs
                         changing  a million calls whose sizes never repeat, in a pool of 4 GiB
  --allocators LIST    gpuarena, cudaMalloc, cudaMallocAsync, rmm-pool, rmm-arena, torch, torch-expand,
                       torch-gpuarena
  --streams LIST       default, registered, raw
  --host               gpuarena alone, on the host backend; needs no GPU
  --options TEXT       more options for gpuarena's pools
  --torch-plugin FILE  with_torch.cpp, compiled; waited for while FILE.pending exists
  --torch-ours FILE    the Python package's allocator for PyTorch, compiled; waited for likewise
  --patience FACTOR    multiplies every time slice, and the million calls of `changing`
  --csv FILE           also write the figures there
)";

using Names = std::vector<std::string>;

const Names usual_workloads = {"pair-4k", "pair-64m", "churn-1k",   "churn-100k", "replay",  "rmm-replay", "torch-replay",
                               "random",  "threads",  "one-stream", "producer",   "kernels", "in-turn",    "million",
                               "cold-1g", "cold-400", "reserve",    "room",       "tight",   "passes"};
const Names long_workloads = {"fullest", "slabs", "changing"};
// gpuarena inside PyTorch needs a process of its own, but its figures go in gpuarena's column.
const std::string ours_in_torch = "torch-gpuarena";
// gpuarena comes late, so that a plug-in being compiled meanwhile does not take one of its cores.
const Names all_allocators = {"cudaMalloc", "cudaMallocAsync", "rmm-pool", "rmm-arena", "torch", "torch-expand", ours_in_torch, ours};
const Names all_streams = {"default", "registered", "raw"};

struct Arguments {
  Names workloads = usual_workloads, allocators = all_allocators, streams = all_streams;
  std::string traces, options, torch_plugin, torch_ours, csv;
  bool host = false;
  double patience = 1;
};

bool has(const Names &names, const std::string &name) { return std::count(names.begin(), names.end(), name) != 0; }

Names split(const std::string &text, char separator) {
  Names parts;
  std::istringstream in(text);
  for (std::string part; std::getline(in, part, separator);) parts.push_back(part);
  return parts;
}

Names choose(const std::string &list, const Names &known, const Names &also_known = {}) {
  const Names names = split(list, ',');
  for (const std::string &name : names) {
    if (!has(known, name) && !has(also_known, name)) throw std::runtime_error("unknown name '" + name + "'; see --help");
  }
  return names;
}

Arguments parse(int argc, char **argv) {
  const option flags[] = {{"traces", 1, nullptr, 't'},       {"workloads", 1, nullptr, 'w'}, {"allocators", 1, nullptr, 'a'},
                          {"streams", 1, nullptr, 's'},      {"host", 0, nullptr, 'H'},      {"options", 1, nullptr, 'o'},
                          {"torch-plugin", 1, nullptr, 'T'}, {"patience", 1, nullptr, 'p'},  {"csv", 1, nullptr, 'c'},
                          {"torch-ours", 1, nullptr, 'O'},   {"help", 0, nullptr, 'h'},      {nullptr, 0, nullptr, 0}};
  Arguments arguments;
  for (int flag; (flag = getopt_long(argc, argv, "h", flags, nullptr)) != -1;) {
    switch (flag) {
      case 't': arguments.traces = optarg; break;
      case 'w': arguments.workloads = choose(optarg, usual_workloads, long_workloads); break;
      case 'a': arguments.allocators = choose(optarg, all_allocators); break;
      case 's': arguments.streams = choose(optarg, all_streams); break;
      case 'H': arguments.host = true; break;
      case 'o': arguments.options = std::string(",") + optarg; break;
      case 'T': arguments.torch_plugin = optarg; break;
      case 'O': arguments.torch_ours = optarg; break;
      case 'p': arguments.patience = std::atof(optarg); break;
      case 'c': arguments.csv = optarg; break;
      case 'h': std::fputs(usage, stdout); std::exit(0);
      default: throw std::runtime_error("see --help");
    }
  }
  if (optind != argc) throw std::runtime_error("unexpected argument '" + std::string(argv[optind]) + "'; see --help");
  if (!(arguments.patience > 0)) throw std::runtime_error("--patience takes a positive number");
  if (arguments.host) arguments.allocators = {ours};
  return arguments;
}

// Returns what `body` wrote, and whether it came to its end.
std::pair<std::string, bool> in_child(double seconds, const std::function<void(FILE *)> &body) {
  int ends[2];
  std::fflush(nullptr);
  const pid_t child = pipe(ends) == 0 ? fork() : -1;
  if (child < 0) throw std::runtime_error("cannot start a process");
  if (child == 0) {
    alarm(static_cast<unsigned>(seconds));
    FILE *out = fdopen(ends[1], "w");
    std::setvbuf(out, nullptr, _IOLBF, 0);
    try {
      body(out);
    } catch (const std::exception &error) {
      std::fprintf(stderr, "%s\n", error.what());
      _exit(1);
    }
    _exit(0);
  }
  close(ends[1]);
  std::string output;
  char buffer[4096];
  for (ssize_t got; (got = read(ends[0], buffer, sizeof buffer)) > 0;) output.append(buffer, static_cast<size_t>(got));
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) std::printf("killed by signal %d\n", WTERMSIG(status));
  return {output, status == 0};
}

bool is_compiled(const std::string &path) {
  const Stopwatch watch;
  while (!path.empty() && access((path + ".pending").c_str(), F_OK) == 0 && watch.seconds() < 60) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return access(path.c_str(), R_OK) == 0;
}

using Contender = void (*)(const Session &);

template <class Function>
Function load(const std::string &library, const char *name) {
  void *handle = dlopen(library.c_str(), RTLD_LAZY);
  void *entry = handle ? dlsym(handle, name) : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function>(entry);
}

Contender contender(const std::string &allocator, const Arguments &arguments) {
  if (allocator == ours) return run_gpuarena;
  if (allocator == "cudaMalloc") return run_cuda_malloc;
  if (allocator == "cudaMallocAsync") return run_cuda_malloc_async;
  if (allocator == "rmm-pool") return run_rmm_pool;
  if (allocator == "rmm-arena") return run_rmm_arena;
  setenv("PYTORCH_CUDA_ALLOC_CONF", allocator == "torch-expand" ? "expandable_segments:True" : "expandable_segments:False", 1);
  const auto run_torch = load<Contender>(arguments.torch_plugin, "gpuarena_bench_torch");
  if (allocator == ours_in_torch) {
    using Replace = const char *(*)(decltype(gpuarena_framework_allocate) *);
    const auto replace = load<Replace>(arguments.torch_ours, "gpuarena_replace_allocator");
    if (const char *cause = replace(gpuarena_framework_allocate)) throw std::runtime_error(cause);
  }
  return run_torch;
}

void measure(const Arguments &arguments, const std::vector<Script> &traces, const std::string &allocator, FILE *out) {
  const auto platform = arguments.host ? host_platform() : cuda_platform();
  std::vector<StreamKind> kinds;
  for (const StreamKind kind : {StreamKind::Default, StreamKind::Registered, StreamKind::Raw}) {
    if (has(arguments.streams, name_of(kind))) kinds.push_back(kind);
  }
  const auto wants = [&](const std::string &workload) { return has(arguments.workloads, workload); };
  const auto send = [&](const Figure &figure) {
    const std::string note = figure.note.substr(0, std::min<size_t>(figure.note.find_first_of("\t\n"), 300));
    std::fprintf(out, "%s\t%s\t%s\t%s\t%s\t\n", figure.metric.c_str(), figure.subject.c_str(), figure.stream.c_str(),
                 figure.value ? std::to_string(*figure.value).c_str() : "", note.c_str());
  };
  // The host backend only reserves what nobody touches, so its limit may pass the machine's memory.
  const std::string options = (arguments.host ? "backend=host,limit=64GiB" : "backend=cuda") + arguments.options;
  contender(allocator, arguments)({*platform, options, traces, wants, kinds, arguments.patience, send});
}

int run(const Arguments &arguments) {
  const auto traces = arguments.traces.empty() ? std::vector<Script>{} : read_traces(arguments.traces);
  const auto ask_name = [](FILE *out) { std::fprintf(out, "%s\n", gpu_name().value_or("").c_str()); };
  const std::string device = arguments.host ? "the host backend\n" : in_child(60, ask_name).first;
  if (device.size() <= 1) {
    std::puts("skipped: no GPU; --host measures gpuarena without one");
    return skipped;
  }
  std::printf("%u CPUs, %s", std::thread::hardware_concurrency(), device.c_str());

  std::vector<Result> results;
  bool sound = true;
  const bool is_long = std::any_of(long_workloads.begin(), long_workloads.end(),
                                   [&](const std::string &name) { return has(arguments.workloads, name); });
  for (const std::string &allocator : arguments.allocators) {
    if (allocator.rfind("torch", 0) == 0 && !is_compiled(arguments.torch_plugin)) {
      std::printf("%s: left out, for want of --torch-plugin\n", allocator.c_str());
      continue;
    }
    if (allocator == ours_in_torch && !is_compiled(arguments.torch_ours)) {
      std::printf("%s: left out, for want of --torch-ours\n", allocator.c_str());
      continue;
    }
    const std::string column = allocator == ours_in_torch ? ours : allocator;
    const Stopwatch watch;
    const double seconds = (is_long ? 500 : allocator == ours ? 90 : 35) * std::max(1.0, arguments.patience);
    const auto [output, ended] = in_child(seconds, [&](FILE *out) { measure(arguments, traces, allocator, out); });
    std::printf("%s: %s %.1f s\n", allocator.c_str(), ended ? "took" : "STOPPED after", watch.seconds());
    sound = sound && (ended || column != ours);
    for (const std::string &line : split(output, '\n')) {
      const Names fields = split(line, '\t');
      const auto value = fields.at(3).empty() ? std::nullopt : std::optional(std::stod(fields[3]));
      results.push_back({column, {fields[0], fields[1], fields[2], value, fields.at(4)}});
      sound = sound && (value || column != ours);
    }
  }
  if (results.empty()) throw std::runtime_error("nothing was measured; do these workloads need --traces, or other --streams?");
  print_tables(results);
  if (!arguments.csv.empty()) {
    std::ofstream file(arguments.csv);
    write_csv(file, results);
    if (!file.flush()) throw std::runtime_error("cannot write " + arguments.csv);
  }
  // A missed target is a figure; only a failed call is a failure.
  return sound ? 0 : 1;
}

}  // namespace
}  // namespace bench

int main(int argc, char **argv) {
  try {
    return bench::run(bench::parse(argc, argv));
  } catch (const std::exception &error) {
    std::fprintf(stderr, "gpuarena_bench: %s\n", error.what());
    return 2;
  }
}
