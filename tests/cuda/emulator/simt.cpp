#include "simt.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <new>
#include <numeric>
#include <random>
#include <vector>

// Null unless the program is linked with their sanitizer.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, size_t);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
[[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned);
[[gnu::weak]] void __tsan_destroy_fiber(void*);
[[gnu::weak]] void __tsan_switch_to_fiber(void*, unsigned);
[[gnu::weak]] void __tsan_acquire(void*);
[[gnu::weak]] void __tsan_release(void*);
}

namespace simt {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 64 << 10, kRedZoneBytes = 128 << 10;

enum class State { not_started, at_collective, at_barrier, done };

struct Fiber : Thread {
  State state;
  Collective operation;
  void* argument;
  int line, barrier_count;
  uint64_t* barriers;  // synchronization addresses for the block's even and odd barriers
  void* registers[5];
  const void* stack;
  size_t stack_bytes;
  void* tsan_fiber;
};

Fiber scheduler, *current = &scheduler;
const Launch* current_launch;
uint64_t launch_end;

void annotate_release(void* order) { __tsan_release ? __tsan_release(order) : void(); }
void annotate_acquire(void* order) { __tsan_acquire ? __tsan_acquire(order) : void(); }

void start_fiber();

// A fiber starts through ucontext. Later switches avoid it, as it makes a system call each time.
[[gnu::noinline]] void jump_to(Fiber& target) {
  if (&target == &scheduler || target.state != State::not_started) __builtin_longjmp(target.registers, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = const_cast<void*>(target.stack);
  context.uc_stack.ss_size = target.stack_bytes;
  makecontext(&context, start_fiber, 0);
  setcontext(&context);
}

[[gnu::noinline]] void switch_to(Fiber& target) {
  constexpr unsigned kNoSynchronization = 1;
  Fiber& self = *current;
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(self.state == State::done ? nullptr : &fake_stack, target.stack,
                                   target.stack_bytes);
  }
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(target.tsan_fiber, kNoSynchronization);
  current = &target;
  if (__builtin_setjmp(self.registers) == 0) jump_to(target);
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void suspend_fiber(State state) {
  current->state = state;
  switch_to(scheduler);
}

void start_fiber() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  }
  current_launch->kernel(current_launch->argument);
  require(current->copies.is_empty(), "a thread exited with cp.async operations in flight");
  require(current->products.is_empty(), "a thread exited with wgmma operations in flight");
  annotate_release(&launch_end);
  suspend_fiber(State::done);
}

// A block's memory is one mapping: [barriers, red zone][shared memory, red zone][fibers][stacks].
class Block {
 public:
  Block(const Launch& launch, unsigned index)
      : thread_count_(launch.thread_count),
        bytes_(4 * kRedZoneBytes + thread_count_ * (sizeof(Fiber) + kStackBytes)) {
    // ThreadSanitizer must not see an earlier block's accesses at these addresses. munmap clears them.
    if (cached_bytes_ == bytes_) {
      std::swap(memory_, cached_memory_);
      cached_bytes_ = 0;
    } else {
      memory_ = static_cast<char*>(
          mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
      require(memory_ != MAP_FAILED, "out of memory");
    }
    char* const shared = memory_ + kRedZoneBytes;
    std::memset(shared, 0xff, launch.shared_bytes);  // NaN in every type
    if (__asan_poison_memory_region) {
      __asan_poison_memory_region(memory_, 4 * kRedZoneBytes);
      __asan_unpoison_memory_region(shared, launch.shared_bytes);
    }
    fibers_ = reinterpret_cast<Fiber*>(memory_ + 4 * kRedZoneBytes);
    for (unsigned thread = 0; thread < thread_count_; ++thread) {
      Fiber& fiber = *new (fibers_ + thread) Fiber;
      fiber.index = {thread};
      fiber.block = {index};
      fiber.grid = {launch.block_count};
      fiber.shared = shared;
      fiber.barrier_count = 0;
      fiber.proxy_state = ProxyState::visible;
      fiber.has_register_fence = false;
      fiber.state = State::not_started;
      fiber.barriers = reinterpret_cast<uint64_t*>(memory_);
      fiber.stack = memory_ + bytes_ - (thread + 1) * kStackBytes;
      // Staggered, or the tops of all stacks would compete for the same cache sets.
      fiber.stack_bytes = kStackBytes - thread % kWarpSize * 320;
      fiber.tsan_fiber = __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr;
    }
  }

  Block(const Block&) = delete;

  ~Block() {
    if (__tsan_destroy_fiber) {
      // Destruction is deferred, because a new fiber that reused an ID would count as ordered after the old
      // one.
      for (unsigned thread = 0; thread < thread_count_; ++thread)
        finished_fibers_.push_back(fibers_[thread].tsan_fiber);
      for (; finished_fibers_.size() > 1024; finished_fibers_.pop_front())
        __tsan_destroy_fiber(finished_fibers_.front());
      munmap(memory_, bytes_);
      return;
    }
    if (__asan_unpoison_memory_region) {
      __asan_unpoison_memory_region(memory_, 4 * kRedZoneBytes);
      for (unsigned thread = 0; thread < thread_count_; ++thread) {
        const Fiber& fiber = fibers_[thread];
        __asan_unpoison_memory_region(static_cast<const char*>(fiber.stack) + fiber.stack_bytes - 1024, 1024);
      }
    }
    if (cached_bytes_) munmap(cached_memory_, cached_bytes_);
    cached_memory_ = memory_;
    cached_bytes_ = bytes_;
  }

  // Runs each warp alone up to the next barrier, which is the largest skew that CUDA allows.
  void run(std::mt19937& random) {
    std::vector<unsigned> warps(thread_count_ / kWarpSize);
    std::iota(warps.begin(), warps.end(), 0);
    do {
      std::shuffle(warps.begin(), warps.end(), random);
      for (const unsigned warp : warps) run_warp(fibers_ + warp * kWarpSize, random() % kWarpSize);
      for (unsigned thread = 0; thread < thread_count_; ++thread) {
        const Fiber& fiber = fibers_[thread];
        require(fiber.state == fibers_->state &&
                    (fiber.state != State::at_barrier || fiber.line == fibers_->line),
                "the threads of a block diverge at a barrier");
      }
    } while (fibers_->state == State::at_barrier);
  }

 private:
  static void run_warp(Fiber* lanes, unsigned order) {
    while (true) {
      void* arguments[kWarpSize];
      unsigned waiting_count = 0, matching_count = 0;
      for (unsigned lane = 0; lane < kWarpSize; ++lane) switch_to(lanes[lane ^ order]);
      for (unsigned lane = 0; lane < kWarpSize; ++lane) {
        if (lanes[lane].state != State::at_collective) continue;
        ++waiting_count;
        matching_count += lanes[lane].operation == lanes->operation;
        arguments[lane] = lanes[lane].argument;
      }
      if (waiting_count == 0) return;
      require(matching_count == kWarpSize, "the lanes of a warp diverge at a collective");
      lanes->operation(arguments);
    }
  }

  static inline std::deque<void*> finished_fibers_;
  static inline char* cached_memory_;
  static inline size_t cached_bytes_;
  const unsigned thread_count_;
  const size_t bytes_;
  char* memory_ = nullptr;
  Fiber* fibers_;
};

}  // namespace

Thread& get_current_thread() { return *current; }

void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "emulator: %s\n", message);
  _exit(3);
}

void run_collective(Collective operation, void* argument) {
  current->operation = operation;
  current->argument = argument;
  suspend_fiber(State::at_collective);
}

void wait_for_block(int line) {
  void* const order = current->barriers + current->barrier_count++ % 2;
  current->line = line;
  annotate_release(order);
  suspend_fiber(State::at_barrier);
  if (current->proxy_state == ProxyState::fenced) current->proxy_state = ProxyState::visible;
  annotate_acquire(order);
}

void run_grid(const Launch& launch, unsigned seed) {
  current_launch = &launch;
  if (__tsan_get_current_fiber) scheduler.tsan_fiber = __tsan_get_current_fiber();
  std::mt19937 random(seed);
  std::vector<unsigned> order(launch.block_count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  for (const unsigned index : order) Block(launch, index).run(random);
  annotate_acquire(&launch_end);
}

}  // namespace simt
