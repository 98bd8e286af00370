#include "cases.hpp"

#include <fnmatch.h>
#include <getopt.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <thread>
#include <vector>

namespace harness {
namespace {

constexpr int skipped_status = 77;

const char usage[] = R"([OPTION]... [PATTERN]...
Runs the cases whose names match a PATTERN, such as 'trim*' or '!(soak*)', or all of them.

  --options TEXT    options for every pool, such as backend=cuda,pages=slabs
  --jobs N          processes at a time (1)
  --per-process N   cases that may share a process, and so the cost of starting a driver (1)
  --timeout SECONDS for each case (30)
  --soak SECONDS    how long the cases that run by the clock go on (2)
  --list            only name the cases
)";

struct Case {
  const char *name;
  void (*body)();
  Company company;
};

std::vector<Case> &all_cases() {
  static std::vector<Case> cases;
  return cases;
}

struct {
  std::string options;
  size_t jobs = 1, per_process = 1;
  unsigned timeout = 30;
  double soak = 2;
} settings;

using Batch = std::vector<Case>;

// The runner never calls a driver itself, since a forked child could not use one afterwards.
class Runner {
 public:
  explicit Runner(const std::vector<Case> &cases) {
    Batch shared;
    for (const Case &one : cases) {
      if (one.company == Company::Alone) queue_.push_back({one});
      if (one.company == Company::OwnProcess) queue_.push_front({one});
      if (one.company == Company::Any) shared.push_back(one);
    }
    // Dealt out like cards, because slow cases tend to be neighbours.
    std::vector<Batch> batches((shared.size() + settings.per_process - 1) / settings.per_process);
    for (size_t i = 0; i < shared.size(); ++i) batches[i % batches.size()].push_back(shared[i]);
    queue_.insert(queue_.begin(), batches.begin(), batches.end());
  }

  int run() {
    while (!queue_.empty() || !running_.empty()) {
      if (may_start()) {
        start(queue_.front());
        queue_.pop_front();
      } else {
        reap();
      }
    }
    std::printf("%zu passed, %zu skipped, %zu failed\n", passed_, skipped_, failed_.size());
    for (const char *name : failed_) std::printf("failed: %s\n", name);
    return !failed_.empty() ? 1 : passed_ == 0 ? skipped_status : 0;
  }

 private:
  // The child writes one byte to `progress` for each case that passes.
  struct Child {
    Batch batch;
    FILE *output, *progress;
  };

  bool may_start() const {
    if (queue_.empty() || running_.size() >= settings.jobs) return false;
    return running_.empty() || (queue_.front()[0].company != Company::Alone &&
                                running_.begin()->second.batch[0].company != Company::Alone);
  }

  void start(const Batch &batch) {
    const Child child{batch, std::tmpfile(), std::tmpfile()};
    std::fflush(nullptr);
    const pid_t pid = child.output && child.progress ? fork() : -1;
    if (pid < 0) fail(__FILE__, __LINE__, std::strerror(errno));
    if (pid == 0) play(child);
    running_[pid] = child;
  }

  [[noreturn]] static void play(const Child &child) {
    dup2(fileno(child.output), STDOUT_FILENO);
    dup2(fileno(child.output), STDERR_FILENO);
    for (const Case &one : child.batch) {
      alarm(settings.timeout + static_cast<unsigned>(settings.soak));
      const auto begun = std::chrono::steady_clock::now();
      one.body();
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - begun;
      std::printf("passed   %s (%.2f s)\n", one.name, took.count());
      std::fputc('.', child.progress);
      std::fflush(nullptr);
    }
    _exit(0);
  }

  void reap() {
    int status = 0;
    const Child child = running_.extract(wait(&status)).mapped();
    std::rewind(child.output);
    for (int c; (c = std::fgetc(child.output)) != EOF;) std::putchar(c);
    const size_t done = static_cast<size_t>(lseek(fileno(child.progress), 0, SEEK_END));
    std::fclose(child.output);
    std::fclose(child.progress);
    passed_ += done;
    if (done == child.batch.size()) return;

    const char *name = child.batch[done].name;
    if (WIFEXITED(status) && WEXITSTATUS(status) == skipped_status) {
      std::printf("skipped  %s\n", name);
      ++skipped_;
    } else {
      const char *how = !WIFSIGNALED(status) ? "" : WTERMSIG(status) == SIGALRM ? "timed out" : strsignal(WTERMSIG(status));
      std::printf("FAILED   %s %s\n", name, how);
      failed_.push_back(name);
    }
    const Batch rest(child.batch.begin() + static_cast<ptrdiff_t>(done) + 1, child.batch.end());
    if (!rest.empty()) queue_.push_front(rest);
  }

  std::deque<Batch> queue_;
  std::map<pid_t, Child> running_;
  size_t passed_ = 0, skipped_ = 0;
  std::vector<const char *> failed_;
};

[[noreturn]] void leave(int status, const std::string &message) {
  std::printf("    %s\n", message.c_str());
  std::fflush(stdout);
  _exit(status);
}

}  // namespace

bool add_case(const char *name, void (*body)(), Company company) {
  all_cases().push_back({name, body, company});
  return true;
}

const std::string &pool_options() { return settings.options; }
double soak_seconds() { return settings.soak; }

void fail(const char *file, int line, const std::string &what) {
  const char *slash = std::strrchr(file, '/');
  leave(1, std::string(slash ? slash + 1 : file) + ":" + std::to_string(line) + ": " + what);
}

void skip(const std::string &why) { leave(skipped_status, why); }

void check_status(const char *file, int line, const char *call, gpuarena_status got, gpuarena_status wanted,
                  const char *words) {
  if (got == GPUARENA_OK && wanted == GPUARENA_OK) return;
  const std::string message = got == GPUARENA_OK ? "" : gpuarena_last_error();
  if (got == wanted && !message.empty() && message.find(words) != std::string::npos) return;
  fail(file, line,
       std::string(call) + " gave status " + std::to_string(got) + " \"" + message + "\"; expected " +
           std::to_string(wanted) + (*words ? std::string(" and \"") + words + '"' : ""));
}

void on_threads(size_t count, const std::function<void(size_t)> &body) {
  std::vector<std::thread> threads;
  for (size_t index = 0; index < count; ++index) threads.emplace_back(body, index);
  for (std::thread &thread : threads) thread.join();
}

}  // namespace harness

int main(int argc, char **argv) {
  using namespace harness;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const option flags[] = {{"options", 1, nullptr, 'o'}, {"jobs", 1, nullptr, 'j'}, {"per-process", 1, nullptr, 'p'},
                          {"timeout", 1, nullptr, 't'}, {"soak", 1, nullptr, 's'}, {"list", 0, nullptr, 'l'},
                          {"help", 0, nullptr, 'h'},    {nullptr, 0, nullptr, 0}};
  const auto count = [] { return static_cast<unsigned>(std::max(1, std::atoi(optarg))); };
  bool list = false;
  for (int flag; (flag = getopt_long(argc, argv, "h", flags, nullptr)) != -1;) {
    switch (flag) {
      case 'o': settings.options = optarg; break;
      case 'j': settings.jobs = count(); break;
      case 'p': settings.per_process = count(); break;
      case 't': settings.timeout = count(); break;
      case 's': settings.soak = count(); break;
      case 'l': list = true; break;
      default: std::printf("Usage: %s %s", argv[0], usage); return flag == 'h' ? 0 : 2;
    }
  }
  std::vector<Case> chosen;
  for (const Case &one : all_cases()) {
    const auto matches = [&](const char *pattern) { return fnmatch(pattern, one.name, FNM_EXTMATCH) == 0; };
    if (optind == argc || std::any_of(argv + optind, argv + argc, matches)) chosen.push_back(one);
  }
  if (chosen.empty()) {
    std::puts("No case matches; see --list.");
    return 2;
  }
  if (!list) return Runner(chosen).run();
  for (const Case &one : chosen) std::puts(one.name);
}
