// Runs a kernel on the host, with a fiber for each CUDA thread.
//
// simt.cpp and collectives.cpp are built without sanitizers. They tell ThreadSanitizer of exactly the
// orderings that CUDA promises (launches and barriers), so any other sharing between threads is reported as a
// race.
#pragma once

#include <cstddef>
#include <cstdint>

namespace simt {

// Prints `message` and exits unless `condition` holds.
void require(bool condition, const char* message);

struct Index {
  unsigned x;
};

// A cp.async operation that has been issued.
struct Copy {
  void* target;
  const void* source;
};

// A wgmma operation that has been issued.
struct Product {
  float (*d)[4];
  const uint32_t* a;
  uint32_t a_at_issue[4];
  uint64_t b;
  int fragment_count;
  bool transposed, accumulate;
};

// A thread's asynchronous operations in flight. They complete in groups, in the order of their commits.
template <class Operation, int kCapacity>
class AsyncQueue {
 public:
  bool is_empty() const { return size_ == 0; }

  void issue(const Operation& operation) {
    require(size_ < kCapacity, "too many asynchronous operations are in flight");
    entries_[size_++] = {operation, group_count_};
  }

  void commit_group() { ++group_count_; }

  // Calls complete(operation) for all committed groups but the last `pending_group_count`.
  template <class Complete>
  void wait_for_groups(int pending_group_count, Complete complete) {
    int pending_count = 0;
    for (int index = 0; index < size_; ++index) {
      const Entry entry = entries_[index];
      if (entry.group < group_count_ - pending_group_count) {
        complete(entry.operation);
      } else {
        entries_[pending_count++] = entry;
      }
    }
    size_ = pending_count;
  }

 private:
  struct Entry {
    Operation operation;
    int group;
  } entries_[kCapacity];
  int size_ = 0, group_count_ = 0;
};

// A thread's copies become visible to wgmma through a proxy fence and then a barrier.
enum class ProxyState { written, fenced, visible };

// The state of one CUDA thread.
struct Thread {
  Index index, block, grid;
  void* shared;
  AsyncQueue<Copy, 64> copies;
  AsyncQueue<Product, 24> products;
  ProxyState proxy_state;
  bool has_register_fence;
};

Thread& get_current_thread();

// Calls operation(arguments) once, when all 32 lanes have arrived, with each lane's argument.
using Collective = void (*)(void* const* arguments);
void run_collective(Collective operation, void* argument);

void wait_for_block(int line);

struct Launch {
  void (*kernel)(const void*);
  const void* argument;
  unsigned block_count, thread_count;
  size_t shared_bytes;
};

// `seed` decides the order of blocks, warps and lanes.
void run_grid(const Launch& launch, unsigned seed);

}  // namespace simt
