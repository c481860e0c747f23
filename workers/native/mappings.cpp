#include "mappings.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <cerrno>
#include <map>
#include <vector>

namespace shardloader {
namespace {

// The handler can take no lock, so slots are in a list that only grows, and are used again.
struct Slot {
  std::atomic<uintptr_t> start{0};
  std::atomic<size_t> size{0};
  std::atomic<bool> has_failed{false};
  std::atomic<std::atomic<int64_t>*> watch{nullptr};
  int64_t tag = 0;
  std::shared_ptr<std::atomic<int64_t>> kept_watch;
  Slot* next = nullptr;
};

std::atomic<Slot*> first_slot{nullptr};
// Never destroyed, since other threads may outlive the destructors of statics.
auto& slots_by_start = *new std::map<uintptr_t, Slot*>;
auto& free_slots = *new std::vector<Slot*>;

thread_local sigjmp_buf* way_out = nullptr;  // of `try_reading`

struct sigaction former_action;
std::atomic<bool> is_passing_on{false};
std::atomic<void*> last_passed_on{nullptr};

Slot* slot_of(const uint8_t* within) {
  const auto address = reinterpret_cast<uintptr_t>(within);
  auto after = slots_by_start.upper_bound(address);
  if (after == slots_by_start.begin()) return nullptr;
  Slot* slot = (--after)->second;
  return address - slot->start < slot->size ? slot : nullptr;
}

bool replace_with_zeros(uintptr_t address) {
  for (Slot* slot = first_slot; slot; slot = slot->next) {
    const uintptr_t start = slot->start;
    const size_t size = slot->size;
    if (!start || address - start >= size || slot->start != start) continue;
    // Before the zeros, so that no thread can have read those and find the mapping sound.
    slot->has_failed = true;
    if (std::atomic<int64_t>* watch = slot->watch) *watch = slot->tag;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    return mmap(reinterpret_cast<void*>(start), size, PROT_READ, kFlags, -1, 0) != MAP_FAILED;
  }
  return false;
}

// The former handler may pass the signal back to ours, as Python's faulthandler does, or return with nothing mended.
// Either would go on for ever, so the second time ends the process.
void pass_on(int number, siginfo_t* info, void* context, bool is_fault) {
  if (!is_fault && former_action.sa_handler == SIG_IGN) return;
  const bool has_handler = former_action.sa_handler != SIG_DFL && former_action.sa_handler != SIG_IGN;
  const bool is_repeated = is_fault && last_passed_on.exchange(info->si_addr) == info->si_addr;
  if (!has_handler || is_repeated || is_passing_on.exchange(true)) {
    signal(number, SIG_DFL);
    raise(number);
  } else if (former_action.sa_flags & SA_SIGINFO) {
    former_action.sa_sigaction(number, info, context);
  } else {
    former_action.sa_handler(number);
  }
  is_passing_on = false;
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  const int kept_errno = errno;
  const bool is_fault = info->si_code > 0;  // and not sent by a process
  if (!is_fault || !replace_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr))) {
    if (is_fault && way_out) siglongjmp(*way_out, 1);
    pass_on(number, info, context, is_fault);
  }
  errno = kept_errno;
}

}  // namespace

void catch_mapping_failures() {
  struct sigaction action {};
  sigaction(SIGBUS, nullptr, &action);
  if (action.sa_sigaction == on_bus_error) return;
  former_action = action;
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  sigemptyset(&action.sa_mask);
  sigaction(SIGBUS, &action, nullptr);
}

const uint8_t* map_file(int descriptor, size_t size) {
  catch_mapping_failures();
  void* memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  // FUSE with direct_io refuses only shared mappings, and a private one that is never written reads the same.
  if (memory == MAP_FAILED) memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (memory == MAP_FAILED) return nullptr;
  if (free_slots.empty()) {
    free_slots.push_back(new Slot);
    free_slots.back()->next = first_slot;
    first_slot = free_slots.back();
  }
  Slot* slot = free_slots.back();
  free_slots.pop_back();
  slot->size = size;
  slot->start = reinterpret_cast<uintptr_t>(memory);
  slots_by_start[slot->start] = slot;
  return static_cast<const uint8_t*>(memory);
}

void unmap_file(const uint8_t* start) {
  Slot* slot = slot_of(start);
  slots_by_start.erase(slot->start.exchange(0));
  munmap(const_cast<uint8_t*>(start), slot->size);
  slot->has_failed = false;
  slot->watch = nullptr;
  slot->kept_watch.reset();
  free_slots.push_back(slot);
}

bool has_failed(const uint8_t* within) {
  const Slot* slot = slot_of(within);
  return slot && slot->has_failed;
}

bool try_reading(const std::function<void()>& read) {
  struct Reset {
    ~Reset() { way_out = nullptr; }
  } reset;
  sigjmp_buf here;
  if (sigsetjmp(here, 0)) return false;  // the handler blocks no signal, so there is no mask to restore
  way_out = &here;
  read();
  return true;
}

void Watch::add(const uint8_t* within, int64_t tag) {
  Slot* slot = slot_of(within);
  if (!slot) return;
  require(!slot->kept_watch || slot->kept_watch == failed_, "the mapping has another watch");
  if (!slot->kept_watch) {
    slot->tag = tag;
    slot->kept_watch = failed_;
    slot->watch = failed_.get();
  }
  if (slot->has_failed) *failed_ = tag;
}

}  // namespace shardloader
