#include "torch_pool.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace cw::cpu {
namespace {

#if defined(__APPLE__)
constexpr char kTorchLibrary[] = "@rpath/libtorch_cpu.dylib";
#else
constexpr char kTorchLibrary[] = "libtorch_cpu.so";
#endif

template <class Function>
Function* find_torch_function(const char* name) {
  void* library = dlopen(kTorchLibrary, RTLD_LAZY | RTLD_NOLOAD);
  void* address = library ? dlsym(library, name) : nullptr;
  if (!address)
    throw std::runtime_error(std::string("cwkernels needs torch 2.11 or later: found no ") + name);
  return reinterpret_cast<Function*>(address);
}

void run_on_torch_threads(int count, const std::function<void()>& work) {
  using Callback = void(int64_t begin, int64_t end, void* context);
  static auto* const parallel_for =
      find_torch_function<int32_t(int64_t, int64_t, int64_t, Callback*, const void*)>("torch_parallel_for");
  const auto callback = [](int64_t begin, int64_t end, void* context) {
    for (; begin < end; ++begin) (*static_cast<const std::function<void()>*>(context))();
  };
  if (parallel_for(0, count, 1, callback, &work) != 0) throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace

ThreadPool get_torch_pool() {
  static auto* const get_threads = find_torch_function<int32_t(uint32_t*)>("torch_get_num_threads");
  uint32_t thread_count;
  if (get_threads(&thread_count) != 0) throw std::runtime_error("torch_get_num_threads failed");
  return {int(thread_count), run_on_torch_threads};
}

}  // namespace cw::cpu
