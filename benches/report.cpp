#include "report.hpp"

#include <algorithm>
#include <cstdio>

namespace bench {
namespace {

enum class Better { Lower, Higher };

// What a target bounds.
enum class Judged {
  // How many times better than the best peer.
  Lead,
  // Our figure over that of `Metric::rival`.
  Multiple,
  Figure,
  // Only that there is a figure.
  Completion,
};

struct Metric {
  const char *key, *unit, *title;
  Better better;
  Judged judged;
  // On the default or a registered stream, and on a raw handle. A second bound is the harder one.
  std::vector<double> targets = {}, raw_targets = {};
  const char *rival = nullptr;
};

constexpr Better lower = Better::Lower, higher = Better::Higher;
constexpr Judged lead = Judged::Lead;

const Metric metrics[] = {
    {"pair-4k", "ns/call", "allocate and free 4 KiB", lower, lead, {4, 8}, {1}},
    {"pair-64m", "ns/call", "allocate and free 64 MiB", lower, lead},
    {"churn-1k", "ns/call", "1,000 live blocks up to 4 MiB, warm passes of 10,000 steps", lower, lead},
    {"fill-100k", "ns/call", "100,000 blocks up to 64 KiB from a cold pool (RMM's is filled beforehand)", lower, lead},
    {"churn-100k", "ns/call", "then one pass of 100,000 steps over them", lower, lead, {10}, {10}},
    {"replay", "ns/call", "warm replay", lower, lead, {12}, {5}},
    {"rmm-replay", "ns/call", "the same through RMM's device_async_resource_ref", lower, lead, {5}, {5}},
    {"torch-replay", "ns/call", "the same through c10::Allocator; raw is a side stream of PyTorch's", lower, lead, {4}, {4}},
    {"tail", "ns", "99.9th percentile of a call in a warm replay, with a clock reading", lower, Judged::Figure, {1000}, {1000}},
    {"random", "ns/call", "RMM's random allocations: 10,000 up to 16 MiB, warm", lower, lead},
    {"threads", "M calls/s", "16 threads, a stream each, 64 live blocks up to 256 KiB", higher, lead, {40}, {40}},
    {"one-stream", "M calls/s", "the same on one stream", higher, lead, {5}, {5}},
    {"producer", "M calls/s", "one thread and stream allocates, another frees", higher, lead, {5}, {5}},
    {"kernels", "ms", "400 kernels on four streams, each on a new block", lower, Judged::Multiple, {1}, {1}, "cudaMallocAsync"},
    {"kernels-held", "MiB", "held by those", lower, Judged::Multiple, {1.1}, {1.1}, "cudaMallocAsync"},
    {"in-turn", "ns/call", "allocate and free 4 KiB on each stream in turn", lower, lead},
    {"in-turn-held", "MiB", "held by those", lower, Judged::Figure},
    {"live-10k", "ns/call", "churn of 10,000 live blocks up to 4 KiB", lower, Judged::Figure},
    {"live-1m", "ns/call", "churn of a million", lower, Judged::Figure},
    {"million", "times", "the second over the first", lower, Judged::Figure, {2}},
    {"metadata", "bytes", "resident host memory for each of the million", lower, Judged::Figure, {100}},
    {"cold-1g", "ms", "sixteen 1 GiB blocks from a cold pool", lower, Judged::Multiple, {6}, {}, "cudaMalloc"},
    {"cold-400", "ms", "400 blocks of random sizes from a cold pool", lower, Judged::Multiple, {1}, {}, "cudaMallocAsync"},
    {"reserve", "ms", "creating a pool with three quarters of the device in reserve", lower, Judged::Figure, {100}},
    {"room", "%", "peak live / peak held, with room to spare", higher, Judged::Figure},
    {"room-mean", "%", "the mean of those", higher, Judged::Figure, {97}},
    {"mapping", "calls", "mapping calls in passes 3 to 20", lower, Judged::Figure, {0}},
    {"tight", "ms", "20 passes (a peer's 2) with limit = peak live / 0.98", lower, Judged::Completion},
    {"tight-mapping", "calls", "mapping calls in passes 3 to 20 at that limit", lower, Judged::Figure, {0}},
    {"first-pass", "ms", "a first pass in which each new block is written once", lower, Judged::Multiple, {1.5}, {}, "torch-expand"},
    {"later-pass", "ms", "a later one", lower, Judged::Figure},
    {"tight-pass", "times", "a later one at that limit, over one with room", lower, Judged::Figure, {1.05}},
    {"fullest", "%", "peak live / limit: the highest whole percentage at which 20 passes complete", higher, Judged::Figure},
    {"fullest-mapping", "calls", "mapping calls in passes 3 to 20 at that limit", lower, Judged::Figure, {0}},
    {"slabs", "%", "peak live / limit, with gpuarena on slabs: the highest at which five passes complete", higher, Judged::Figure},
    {"slabs-steady", "%", "the highest of ten such percentages in a row that all complete", higher, Judged::Figure},
    {"changing", "us/call", "sizes from 512 bytes to 256 MiB that never repeat, with 95% of 4 GiB live", lower, Judged::Completion},
    {"changing-mapping", "calls", "mapping calls for each allocation or free", lower, Judged::Figure},
    {"changing-views", "views", "the most views meanwhile", lower, Judged::Figure, {1024}},
    {"changing-addresses", "times", "the most addresses that they take, over the limit", lower, Judged::Figure, {64}},
};

std::string text(const char *format, double value) {
  char buffer[64];
  std::snprintf(buffer, sizeof buffer, format, value);
  return buffer;
}

std::string shown(double value) { return text(value >= 1000 ? "%.0f" : value >= 10 ? "%.1f" : "%.2f", value); }

template <class Item>
void add_once(std::vector<Item> &items, const Item &item) {
  if (std::find(items.begin(), items.end(), item) == items.end()) items.push_back(item);
}

std::string against(const std::vector<double> &targets, double value, Better better) {
  std::string verdict;
  for (const double target : targets) {
    const bool met = better == higher ? value >= target : value <= target;
    verdict += text(better == higher ? "  >=%g " : "  <=%g ", target) + (met ? "met" : "MISSED");
  }
  return verdict;
}

// The results of one line of a table.
class Row {
 public:
  Row(const std::vector<Result> &results, const Metric &metric, const std::string &subject, const std::string &stream)
      : metric_(metric), targets_(stream == "raw" ? metric.raw_targets : metric.targets) {
    for (const Result &result : results) {
      const Figure &figure = result.figure;
      const std::string wanted = stream == "registered" && result.allocator != ours ? "raw" : stream;
      if (figure.metric == metric.key && figure.subject == subject && figure.stream == wanted) cells_.push_back(&result);
    }
  }

  const Figure *of(const std::string &allocator) const {
    for (const Result *cell : cells_) {
      if (cell->allocator == allocator) return &cell->figure;
    }
    return nullptr;
  }

  std::string verdict() const {
    if (!of(ours)) return "";
    if (!of(ours)->value) return "FAILED";
    const double value = *of(ours)->value;
    if (metric_.judged == Judged::Completion) return "completes: met";
    if (metric_.judged == Judged::Figure) return against(targets_, value, metric_.better);
    const Result *peer = best_peer();
    if (!peer) return "";
    const double multiple = value / *peer->figure.value;
    if (metric_.judged == Judged::Multiple) {
      return text("%.2f of ", multiple) + peer->allocator + against(targets_, multiple, lower);
    }
    const double times = metric_.better == higher ? multiple : 1 / multiple;
    return text("%.1fx ", times) + peer->allocator + against(targets_, times, higher);
  }

 private:
  const Result *best_peer() const {
    const Result *best = nullptr;
    for (const Result *cell : cells_) {
      if (cell->allocator == ours || !cell->figure.value || (metric_.rival && cell->allocator != metric_.rival)) continue;
      if (!best || (cell->figure.value < best->figure.value) == (metric_.better == lower)) best = cell;
    }
    return best;
  }

  const Metric &metric_;
  const std::vector<double> &targets_;
  std::vector<const Result *> cells_;
};

// Only for an allocator that got through every trace.
void add_mean_room(std::vector<Result> &results, const std::string &allocator) {
  double sum = 0, count = 0;
  for (const Result &result : results) {
    if (result.allocator != allocator || result.figure.metric != "room") continue;
    if (!result.figure.value) return;
    sum += *result.figure.value;
    ++count;
  }
  if (count > 1) results.push_back({allocator, {"room-mean", "", "default", sum / count, ""}});
}

int column_width(const std::string &allocator) { return std::max(9, static_cast<int>(allocator.size()) + 1); }

void print_table(const std::vector<Result> &results, const std::vector<std::string> &allocators, const Metric &metric) {
  std::vector<std::pair<std::string, std::string>> lines;
  std::vector<std::string> notes;
  for (const auto &[allocator, figure] : results) {
    if (figure.metric != metric.key) continue;
    add_once(lines, {figure.subject, figure.stream});
    // cudaMalloc is always cut short, and at a tight limit a peer's failure is the figure.
    const bool expected = figure.value ? allocator == "cudaMalloc" : metric.judged == Judged::Completion && allocator != ours;
    if (!figure.note.empty() && !expected) add_once(notes, allocator + " " + figure.subject + ": " + figure.note);
  }
  if (lines.empty()) return;
  std::printf("%s, %s: %s\n", metric.key, metric.unit, metric.title);
  for (const auto &[subject, stream] : lines) {
    const Row row(results, metric, subject, stream);
    std::printf(" %-15s %-10s", subject.c_str(), stream.c_str());
    for (const std::string &allocator : allocators) {
      const Figure *figure = row.of(allocator);
      const std::string cell = !figure ? "-" : figure->value ? shown(*figure->value) : "fails";
      std::printf("%*s", column_width(allocator), cell.c_str());
    }
    std::printf("  %s\n", row.verdict().c_str());
  }
  for (const std::string &note : notes) std::printf("  (%s)\n", note.c_str());
}

// Quoted, and kept from being read as a spreadsheet's formula.
std::string csv_text(const std::string &value) {
  std::string quoted = value.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
  for (const char c : value) quoted += c == '"' ? "\"\"" : std::string(1, c);
  return quoted + '"';
}

}  // namespace

void print_tables(const std::vector<Result> &measured) {
  std::vector<Result> results = measured;
  std::stable_partition(results.begin(), results.end(), [](const Result &result) { return result.allocator == ours; });
  std::vector<std::string> allocators;
  for (const Result &result : results) add_once(allocators, result.allocator);
  std::printf("\n%27s", "");
  for (const std::string &allocator : allocators) {
    add_mean_room(results, allocator);
    std::printf("%*s", column_width(allocator), allocator.c_str());
  }
  std::printf("  ratio and targets\n");
  for (const Metric &metric : metrics) print_table(results, allocators, metric);
  // A workload fails under its own name, which need not be that of a table.
  for (const auto &[allocator, figure] : results) {
    const auto is_its_table = [&name = figure.metric](const Metric &metric) { return name == metric.key; };
    if (std::any_of(std::begin(metrics), std::end(metrics), is_its_table)) continue;
    std::printf("%s FAILED for %s %s: %s\n", figure.metric.c_str(), allocator.c_str(), figure.subject.c_str(), figure.note.c_str());
  }
}

void write_csv(std::ostream &out, const std::vector<Result> &results) {
  out << "metric,subject,stream,allocator,value,unit,note\n";
  for (const Metric &metric : metrics) {
    for (const auto &[allocator, figure] : results) {
      if (figure.metric != metric.key) continue;
      out << metric.key << ',' << csv_text(figure.subject) << ',' << figure.stream << ',' << allocator << ','
          << (figure.value ? text("%.6g", *figure.value) : "") << ',' << metric.unit << ',' << csv_text(figure.note) << '\n';
    }
  }
}

}  // namespace bench
