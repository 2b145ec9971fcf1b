#include "run_inference.h"

#include <algorithm>
#include <atomic>

#include "schedules/aligned_buffer.h"

namespace cw::cpu {
namespace {

// Below this many multiply-adds per thread, waking a thread costs more than it saves.
constexpr double kMinWorkPerThread = 2e5;

template <class Body>
void run_indices(const ThreadPool& pool, int thread_count, int64_t count, const Body& body) {
  std::atomic<int64_t> next_index{0};
  const auto work = [&] {
    for (int64_t index; (index = next_index++) < count;) body(index);
  };
  thread_count = int(std::min<int64_t>(thread_count, count));
  thread_count <= 1 ? work() : pool.run(thread_count, work);
}

ParallelFor make_parallel_for(const ThreadPool& pool, int thread_count) {
  return {
      thread_count, &pool,
      [](const ParallelFor& self, int64_t count, void (*body)(const void*, int64_t), const void* context) {
        run_indices(*static_cast<const ThreadPool*>(self.pool), self.thread_count, count,
                    [&](int64_t index) { body(context, index); });
      }};
}

}  // namespace

void sum_quadratic_forms(const QuadraticFormParams& params, const InferenceKernels& kernels,
                         const ThreadPool& pool) {
  kernels.sum_quadratic_forms(params, make_parallel_for(pool, pool.thread_count));
}

template <class T>
bool run_whitening(const WhiteningParams<T>& params, int64_t batch_size, const InferenceKernels& kernels,
                   const ThreadPool& pool) {
  const int64_t dim = params.dim, stride = divide_up(dim, kWhiteningAlignment) * kWhiteningAlignment;
  const int64_t area_size = stride * (2 * stride + 2 * kWhiteningChunkRows + 1);
  const double work = double(batch_size) * params.row_count * dim * stride;
  const int thread_count = int(std::clamp<double>(work / kMinWorkPerThread, 1, pool.thread_count));
  // Threads take whole batch elements if there are enough, and otherwise share the rows of each.
  const int group_count = batch_size >= thread_count ? thread_count : 1;
  const int split_count = thread_count / group_count;
  const auto memory = allocate_aligned<double>(group_count * (split_count + 1) * area_size);
  const ParallelFor parallel_for = make_parallel_for(pool, split_count);
  std::atomic<bool> is_regular{true};
  run_indices(pool, group_count, group_count, [&](int64_t group) {
    const WhiteningWorkspace workspace{memory.get() + group * (split_count + 1) * area_size, stride,
                                       area_size};
    for (int64_t batch_index = group; batch_index < batch_size; batch_index += group_count) {
      WhiteningParams<T> element = params;
      const int64_t offset = batch_index * params.row_count * dim;
      element.input += offset;
      element.whitened += offset;
      element.inverse_factor += batch_index * dim * dim;
      if (element.grad_x) element.grad_x += offset;
      if constexpr (sizeof(T) == 4) {
        if (!kernels.whiten32(element, workspace, parallel_for)) is_regular = false;
      } else {
        if (!kernels.whiten64(element, workspace, parallel_for)) is_regular = false;
      }
    }
  });
  return is_regular;
}

template bool run_whitening(const WhiteningParams<float>&, int64_t, const InferenceKernels&,
                            const ThreadPool&);
template bool run_whitening(const WhiteningParams<double>&, int64_t, const InferenceKernels&,
                            const ThreadPool&);

}  // namespace cw::cpu
