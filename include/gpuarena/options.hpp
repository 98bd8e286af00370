// Typed options for a pool. They are only turned into text here; the library checks them when the pool is created.
// This header throws nothing of its own, and compiles without exceptions.
#pragma once

#include <chrono>
#include <cstddef>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace gpuarena {

inline constexpr std::size_t KiB = 1024, MiB = 1024 * KiB, GiB = 1024 * MiB;

enum class backend { cuda, hip, host };
enum class page_mode { automatic, virtual_memory, slabs };

/// A size in an option: a number of bytes, or `percent(80)`.
class amount {
 public:
  // A template, so that 0.8 does not compile and -1 is refused rather than wrapped.
  template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
  amount(Integer bytes) : text_(std::to_string(bytes)) {}

  const std::string& text() const noexcept { return text_; }

 private:
  friend amount percent(double);
  explicit amount(std::string text) : text_(std::move(text)) {}
  std::string text_;
};

inline amount percent(double share) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // A decimal comma would split the option.
  text << std::fixed << share << '%';
  return amount(text.str());
}

/// `options{}.device(1).limit(8 * GiB)`, or the text `"device=1,limit=8GiB"`. A later setting overrides an earlier.
class options {
 public:
  options() = default;
  options(std::string text) : text_(std::move(text)) {}
  options(const char* text) : text_(text ? text : "") {}

  options& backend(gpuarena::backend which) {
    return set("backend", which == backend::cuda ? "cuda" : which == backend::hip ? "hip" : "host");
  }
  options& device(int ordinal) { return set("device", std::to_string(ordinal)); }
  options& limit(const amount& size) { return set("limit", size.text()); }
  options& host_limit(const amount& size) { return set("host_limit", size.text()); }
  options& reserve(const amount& size) { return set("reserve", size.text()); }
  options& headroom(const amount& size) { return set("headroom", size.text()); }
  options& max_idle(const amount& size) { return set("max_idle", size.text()); }
  options& trim_after(std::chrono::milliseconds quiet) { return set("trim_after", std::to_string(quiet.count()) + "ms"); }
  options& max_unclean(const amount& size) { return set("max_unclean", size.text()); }
  options& max_arenas(std::size_t count) { return set("max_arenas", std::to_string(count)); }
  options& pages(page_mode mode) { return set("pages", name(mode)); }
  options& host_pages(page_mode mode) { return set("host_pages", name(mode)); }
  options& free_waits(bool on = true) { return turn("free_waits", on); }
  options& late_frees(bool on = true) { return turn("late_frees", on); }

  options& membarrier(bool on = true) { return turn("membarrier", on); }
  options& fallback(bool on = true) { return turn("fallback", on); }
  options& working_headroom(const amount& size) { return set("working_headroom", size.text()); }
  options& texture_headroom(const amount& size) { return set("texture_headroom", size.text()); }
  options& ram_headroom(const amount& size) { return set("ram_headroom", size.text()); }
  options& pitch_alignment(std::size_t bytes) { return set("pitch_alignment", std::to_string(bytes)); }

  options& trace(std::string_view path) { return set("trace", path); }
  options& dump(std::string_view path) { return set("dump", path); }
  options& leak_report(bool on = true) { return turn("leak_report", on); }
  options& guard_bytes(bool on = true) { return turn("guard_bytes", on); }
  options& guard_pages(bool on = true) { return turn("guard_pages", on); }
  options& poison(bool on = true) { return turn("poison", on); }
  options& nvtx(bool on = true) { return turn("nvtx", on); }

  options& peers(const std::vector<int>& devices) {
    std::string list;
    for (int peer : devices) list += (list.empty() ? "" : "+") + std::to_string(peer);
    return set("peers", list.empty() ? "default" : list);
  }

  /// Any option by its key. The value is quoted, so it may hold commas.
  options& set(std::string_view key, std::string_view value) {
    if (!text_.empty()) text_ += ',';
    text_.append(key).append("=\"");
    for (char letter : value) text_.append(letter == '"' ? 2 : 1, letter);
    text_ += '"';
    return *this;
  }

  const std::string& text() const noexcept { return text_; }

 private:
  options& turn(std::string_view key, bool on) { return set(key, on ? "true" : "false"); }

  static const char* name(page_mode mode) {
    return mode == page_mode::automatic ? "auto" : mode == page_mode::virtual_memory ? "virtual" : "slabs";
  }

  std::string text_;
};

}  // namespace gpuarena
