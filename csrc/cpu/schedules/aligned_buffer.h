// Uninitialized, aligned memory that lives for one call.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace cw::cpu {

struct FreeDeleter {
  void operator()(void* memory) const { std::free(memory); }
};

template <class T>
using AlignedBuffer = std::unique_ptr<T[], FreeDeleter>;

// Returns `count` elements, aligned to a cache line.
template <class T>
AlignedBuffer<T> allocate_aligned(int64_t count) {
  constexpr size_t kHugePage = 1 << 21;
  const size_t bytes = count * sizeof(T);
  // Large buffers use huge pages: malloc maps them anew on each call, and faulting in small pages would take
  // longer than filling them.
  const bool huge = bytes >= 16 * kHugePage;
  void* memory;
  if (posix_memalign(&memory, huge ? kHugePage : 64, bytes)) throw std::bad_alloc();
#if defined(__linux__)
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return AlignedBuffer<T>(static_cast<T*>(memory));
}

}  // namespace cw::cpu
