// Partitions a batch among threads: one thread per batch element if there are many, and otherwise all threads
// on one element at a time.
#include "run.h"

#include <stdexcept>

#include "schedules/round_robin.h"
#include "schedules/split_k.h"

namespace cw::cpu {
namespace {

// A thread must save more than the few microseconds that it takes to start.
constexpr double kBytesOfWorkPerThread = 1.5e6;

// Sets flush-to-zero for its lifetime. Distant pairs have denormal derivatives, which many x86 processors
// handle a hundred times slower than zeros.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved_ | kFlushToZero); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

// Returns the operand bytes that pass through the arithmetic units for one batch element, as a proxy for
// time.
template <class T>
double estimate_element_work(Task task, const Problem& problem) {
  const double row_count = problem.x_row_count + problem.y_row_count;
  int product_count = problem.buffers.grad_x || problem.buffers.grad_y ? 3 : 1;
  if (task == Task::hessian_product) product_count = 7;
  const double work_per_pair = product_count * problem.dim + 16 + 2 * problem.parameters.count;
  return sizeof(T) * (row_count + 32) * row_count / 2 * work_per_pair;
}

int choose_thread_count(double work, const ThreadPool& pool) {
  return std::clamp<double>(work / kBytesOfWorkPerThread, 1, pool.thread_count);
}

template <class Work>
void run_on_threads(const ThreadPool& pool, int thread_count, const Work& work) {
  const auto run_without_denormals = [&] {
    [[maybe_unused]] const FlushDenormals scope;
    work();
  };
  thread_count == 1 ? run_without_denormals() : pool.run(thread_count, run_without_denormals);
}

template <class T>
void write_value(const Problem& problem, int64_t batch_index, double value) {
  value = clamp_value(value, problem.is_nonnegative);
  if (problem.has_float64_value) {
    static_cast<double*>(problem.buffers.value)[batch_index] = value;
  } else {
    static_cast<T*>(problem.buffers.value)[batch_index] = T(value);
  }
}

template <template <class> class Scheduler, class T, template <class> class KernelTable>
void parallelize_within_elements(Task task, const Problem& problem, const KernelTable<T>& kernels,
                                 const ThreadPool& pool, InterruptMonitor& monitor, int thread_count,
                                 int64_t first_batch_index) {
  Scheduler<T> scheduler(task, problem, kernels, thread_count, monitor);
  for (int64_t batch_index = first_batch_index; batch_index < problem.batch_size; ++batch_index) {
    scheduler.start(batch_index);
    run_on_threads(pool, thread_count, [&] { scheduler.run_worker(); });
    if (monitor.is_interrupted()) return;
    write_value<T>(problem, batch_index, scheduler.get_value());
  }
}

// Prefetches x of one batch element. Packing reads it with a stride, in pieces too short for the hardware
// prefetcher.
template <class T>
void prefetch_small_input(const Problem& problem, int64_t batch_index) {
  const int64_t bytes = problem.x_row_count * problem.dim * sizeof(T);
  if (bytes > 1 << 16) return;
  for (int64_t offset = batch_index * bytes; offset < (batch_index + 1) * bytes; offset += 64)
    __builtin_prefetch(static_cast<const char*>(problem.buffers.x) + offset, 0, 2);
}

template <template <class> class Scheduler, class T, template <class> class KernelTable>
void parallelize_over_batch(Task task, const Problem& problem, const KernelTable<T>& kernels,
                            const ThreadPool& pool, InterruptMonitor& monitor, int thread_count,
                            int64_t element_count) {
  // Allocated outside the parallel region, so that std::bad_alloc reaches the caller.
  std::vector<std::unique_ptr<Scheduler<T>>> schedulers(thread_count);
  for (auto& scheduler : schedulers)
    scheduler = std::make_unique<Scheduler<T>>(task, problem, kernels, 1, monitor);
  const int64_t grain_size = divide_up(element_count, 16 * thread_count);
  const double element_work = estimate_element_work<T>(task, problem);
  std::atomic<int64_t> next_scheduler{0}, finished_thread_count{0}, next_batch_index{0};
  const auto process_elements = [&](Scheduler<T>& scheduler) {
    for (int64_t first; (first = next_batch_index.fetch_add(grain_size)) < element_count;) {
      for (int64_t batch_index = first; batch_index < std::min(first + grain_size, element_count);
           ++batch_index) {
        if (batch_index + 1 < element_count) prefetch_small_input<T>(problem, batch_index + 1);
        scheduler.start(batch_index);
        scheduler.run_single_threaded();
        if (monitor.poll(element_work)) return;
        write_value<T>(problem, batch_index, scheduler.get_value());
      }
    }
  };
  run_on_threads(pool, thread_count, [&] {
    process_elements(*schedulers[next_scheduler++]);
    ++finished_thread_count;
    // Only the calling thread can detect an interrupt, so it polls until the others have finished.
    if (!monitor.is_calling_thread()) return;
    wait_until([&] {
      return finished_thread_count == next_scheduler || monitor.poll(InterruptMonitor::kWorkPerClockRead);
    });
  });
}

template <template <class> class Scheduler, class T, template <class> class KernelTable>
void run_scheduler(Task task, const Problem& problem, const KernelTable<T>& kernels, const ThreadPool& pool,
                   InterruptMonitor& monitor) {
  const double work = estimate_element_work<T>(task, problem);
  const int element_thread_count = choose_thread_count(work, pool);
  const int batch_thread_count =
      std::min<int64_t>(choose_thread_count(work * problem.batch_size, pool), problem.batch_size);
  int64_t distributed_count = 0;
  if (problem.batch_size > 1 && batch_thread_count >= element_thread_count) {
    // The remainder of an even partition is parallelized within each element, so that no thread is idle.
    distributed_count =
        problem.batch_size -
        (element_thread_count == batch_thread_count ? problem.batch_size % batch_thread_count : 0);
    parallelize_over_batch<Scheduler>(task, problem, kernels, pool, monitor, batch_thread_count,
                                      distributed_count);
  }
  if (distributed_count < problem.batch_size)
    parallelize_within_elements<Scheduler>(task, problem, kernels, pool, monitor, element_thread_count,
                                           distributed_count);
}

template <class T>
void run_task(Task task, const Problem& problem, const PanelKernels<T>& panel_kernels,
              const SplitKKernels<T>& split_k_kernels, const ThreadPool& pool, InterruptMonitor& monitor) {
  if (task == Task::value_and_grad && should_use_split_k(problem))
    return run_scheduler<SplitKScheduler>(task, problem, split_k_kernels, pool, monitor);
  run_scheduler<RoundRobinScheduler>(task, problem, panel_kernels, pool, monitor);
}

void check_task_arguments(Task task, const Problem& problem) {
  if (problem.dtype != Dtype::float64 && (problem.dtype != Dtype::float32 || task == Task::hessian_product))
    throw std::invalid_argument(
        "no CPU kernel for this task and dtype; expected float64, or float32 unless task=hessian_product");
  const Buffers& buffers = problem.buffers;
  if (task != Task::value_and_grad && (buffers.x_weights || buffers.y_weights))
    throw std::invalid_argument("x_weights and y_weights require task=value_and_grad");
  if (task != Task::hessian_product) return;
  if (buffers.coefficients)
    throw std::invalid_argument("task=hessian_product does not accept coefficients per batch element");
  const RadialFunctionKind kind = problem.radial_function;
  const bool has_unit_rate = problem.parameters.count == 1 && problem.parameters.first[0] == 1;
  if (kind != RadialFunctionKind::inverse_sqrt && kind != RadialFunctionKind::polynomial &&
      !(kind == RadialFunctionKind::gaussian && has_unit_rate)) {
    throw std::invalid_argument(
        "task=hessian_product requires the radial function inverse_sqrt, polynomial, or gaussian with the "
        "one rate 1");
  }
}

}  // namespace

bool run(Task task, const Problem& problem, const KernelSet& kernels, const ThreadPool& pool,
         const InterruptCheck& interrupt_check) {
  check_task_arguments(task, problem);
  InterruptMonitor monitor(interrupt_check);
  if (problem.dtype == Dtype::float32) {
    run_task(task, problem, task == Task::skewness ? kernels.skewness32 : kernels.pair_sum32,
             kernels.split_k32, pool, monitor);
  } else {
    const PanelKernels<double>& panel_kernels = task == Task::skewness          ? kernels.skewness64
                                                : task == Task::hessian_product ? kernels.hessian_product64
                                                                                : kernels.pair_sum64;
    run_task(task, problem, panel_kernels, kernels.split_k64, pool, monitor);
  }
  return !monitor.is_interrupted();
}

}  // namespace cw::cpu
