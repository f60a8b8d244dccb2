// A CUPTI profiler for any CUDA program. At exit it prints the GPU's busy time, its time by kernel, and the
// host's time by CUDA call. It covers the last range that the program marked, or else the whole process.
// Usage: CUDA_INJECTION64_PATH=/path/to/kernel_trace.so PROGRAM
#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

namespace {

struct Interval {
  uint64_t start_ns = 0;
  uint64_t end_ns = 0;

  [[nodiscard]] double get_seconds() const { return static_cast<double>(end_ns - start_ns) * 1e-9; }
};

struct Total {
  double seconds = 0;
  long count = 0;

  void add(Interval interval) {
    seconds += interval.get_seconds();
    ++count;
  }
};
using Totals = std::map<std::string, Total, std::less<>>;

struct Trace {
  Interval range{.end_ns = std::numeric_limits<uint64_t>::max()};  // activity outside it is dropped
  Totals device;
  Totals runtime_calls;
  Totals driver_calls;
  std::vector<Interval> busy_intervals;
};

// Never destroyed: an exit handler reads them.
std::mutex& trace_mutex = *new std::mutex;
Trace& trace = *new Trace;

uint64_t get_timestamp() {
  uint64_t nanoseconds = 0;
  cuptiGetTimestamp(&nanoseconds);
  return nanoseconds;
}

void add_activity(Totals& totals, std::string_view name, Interval interval) {
  if (interval.start_ns < trace.range.start_ns || interval.end_ns > trace.range.end_ns ||
      interval.end_ns < interval.start_ns)
    return;
  auto entry = totals.find(name);
  if (entry == totals.end()) entry = totals.emplace(name, Total()).first;
  entry->second.add(interval);
  if (&totals == &trace.device) trace.busy_intervals.push_back(interval);
}

void add_record(const CUpti_Activity* record) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel10*>(record);
    add_activity(trace.device, kernel->name != nullptr ? kernel->name : "unknown",
                 {kernel->start, kernel->end});
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const auto* copy = reinterpret_cast<const CUpti_ActivityMemcpy6*>(record);
    const char* name = "memcpy on the device";
    if (copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD) name = "memcpy host to device";
    if (copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH) name = "memcpy device to host";
    add_activity(trace.device, name, {copy->start, copy->end});
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const auto* fill = reinterpret_cast<const CUpti_ActivityMemset4*>(record);
    add_activity(trace.device, "memset", {fill->start, fill->end});
  } else if (record->kind == CUPTI_ACTIVITY_KIND_RUNTIME || record->kind == CUPTI_ACTIVITY_KIND_DRIVER) {
    const auto* call = reinterpret_cast<const CUpti_ActivityAPI*>(record);
    const bool is_driver = record->kind == CUPTI_ACTIVITY_KIND_DRIVER;
    const char* name = nullptr;
    cuptiGetCallbackName(is_driver ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API, call->cbid,
                         &name);
    add_activity(is_driver ? trace.driver_calls : trace.runtime_calls, name != nullptr ? name : "unknown",
                 {call->start, call->end});
  }
}

void CUPTIAPI allocate_buffer(uint8_t** buffer, size_t* size, size_t* max_record_count) {
  *size = 16 << 20;
  *buffer = static_cast<uint8_t*>(std::aligned_alloc(8, *size));
  *max_record_count = 0;
}

void CUPTIAPI consume_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t valid_size) {
  const std::scoped_lock lock(trace_mutex);
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, valid_size, &record) == CUPTI_SUCCESS) add_record(record);
  std::free(buffer);
}

void print_totals(const char* title, const Totals& totals, size_t row_count) {
  std::vector<std::pair<std::string, Total>> rows(totals.begin(), totals.end());
  std::ranges::sort(rows, std::greater(), [](const auto& row) { return row.second.seconds; });
  Total sum;
  for (const auto& [name, total] : rows) sum = {sum.seconds + total.seconds, sum.count + total.count};
  std::fprintf(stderr, "%s: %.3f s in %ld calls\n", title, sum.seconds, sum.count);
  for (const auto& [name, total] : rows | std::views::take(row_count)) {
    char* demangled =
        name.starts_with("_Z") ? abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr) : nullptr;
    std::string label = demangled != nullptr ? demangled : name;
    std::free(demangled);
    for (const std::string_view noise : {"void ", "at::native::", "(anonymous namespace)::", "c10::"})
      for (size_t index = 0; (index = label.find(noise)) != std::string::npos;)
        label.erase(index, noise.size());
    std::fprintf(stderr, "%8.3f s %7ld  %.100s\n", total.seconds, total.count, label.c_str());
  }
}

// The GPU is busy while any kernel or copy runs, on any stream.
void print_utilization() {
  std::ranges::sort(trace.busy_intervals, {}, &Interval::start_ns);
  trace.busy_intervals.push_back({trace.range.end_ns, trace.range.end_ns});
  std::vector<Interval> long_gaps;
  Total short_total;
  Total long_total;
  uint64_t busy_until_ns = trace.range.start_ns;
  for (const Interval& interval : trace.busy_intervals) {
    if (const Interval gap{busy_until_ns, interval.start_ns}; gap.start_ns < gap.end_ns) {
      const bool is_long = gap.get_seconds() >= 1e-4;
      (is_long ? long_total : short_total).add(gap);
      if (is_long) long_gaps.push_back(gap);
    }
    busy_until_ns = std::max(busy_until_ns, interval.end_ns);
  }
  const double wall_seconds = trace.range.get_seconds();
  const double busy_seconds = wall_seconds - short_total.seconds - long_total.seconds;
  std::fprintf(stderr, "Kernel trace: the GPU is busy for %.3f of %.3f s (%.0f%%)\n", busy_seconds,
               wall_seconds, 100 * busy_seconds / wall_seconds);
  std::fprintf(stderr, "Idle: %.3f s in %ld gaps under 0.1 ms, %.3f s in %ld longer ones\nLongest gaps:",
               short_total.seconds, short_total.count, long_total.seconds, long_total.count);
  std::ranges::sort(long_gaps, std::greater(), &Interval::get_seconds);
  for (const Interval& gap : long_gaps | std::views::take(6)) {
    std::fprintf(stderr, " %.3f s at %.2f s;", gap.get_seconds(),
                 Interval{trace.range.start_ns, gap.start_ns}.get_seconds());
  }
  std::fputc('\n', stderr);
}

void print_trace() {
  const uint64_t exit_ns = get_timestamp();
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  const std::scoped_lock lock(trace_mutex);
  trace.range.end_ns = std::min(trace.range.end_ns, exit_ns);
  print_utilization();
  print_totals("GPU time", trace.device, 20);
  print_totals("Host time in the runtime API", trace.runtime_calls, 5);
  print_totals("Host time in the driver API", trace.driver_calls, 5);
}

}  // namespace

// Discards what has been recorded so far.
extern "C" void start_trace_range() {
  const uint64_t now_ns = get_timestamp();
  const std::scoped_lock lock(trace_mutex);
  trace = {};
  trace.range.start_ns = now_ns;
}

extern "C" void stop_trace_range() {
  const uint64_t now_ns = get_timestamp();
  const std::scoped_lock lock(trace_mutex);
  trace.range.end_ns = now_ns;
}

// The CUDA driver calls this when it loads the library.
extern "C" int InitializeInjection() {
  cuptiActivityRegisterCallbacks(allocate_buffer, consume_buffer);
  for (const auto kind :
       {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
        CUPTI_ACTIVITY_KIND_RUNTIME, CUPTI_ACTIVITY_KIND_DRIVER})
    cuptiActivityEnable(kind);
  start_trace_range();
  std::atexit(print_trace);
  return 1;
}
