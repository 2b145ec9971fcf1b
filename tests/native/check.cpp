// Tests the CPU backend of each instruction set against the plain loops of reference.cpp.
#include <atomic>
#include <cstdio>
#include <stdexcept>

#include "../../csrc/cpu/instruction_sets.h"
#include "../../csrc/cpu/quantized_interface.h"
#include "check_inference.h"
#include "test_case.h"

using namespace cw;
using cpu::KernelSet;
using cpu::Task;

namespace {

constexpr int kRadialFunctionCount = 6;
int failure_count = 0;

void expect(bool condition, const char* description, int seed = 0) {
  if (condition) return;
  std::printf("failed: %s, seed %d\n", description, seed);
  ++failure_count;
}

template <class T>
void check_results(const KernelSet& kernels, Shape shape, const Options& options, int seed) {
  TestCase<T> test_case(shape, options, seed);
  test_case.run(kernels);
  expect(test_case.matches_reference(), sizeof(T) == 4 ? "float32 results" : "float64 results", seed);
}

Options make_random_options(Task task, int seed) {
  std::mt19937 random(seed);
  Options options;
  options.task = task;
  options.radial_function =
      RadialFunctionKind(seed % (task == Task::value_and_grad ? kRadialFunctionCount : 3));
  options.data = Data(random() % 4);
  options.is_cross_only = random() % 3 == 0;
  options.thread_count = 1 + random() % 4;
  if (task == Task::hessian_product) return options;
  for (bool& needs_grad : options.needs_grad) needs_grad = random() % 5 != 0;
  options.has_element_coefficients = random() % 2;
  if (task == Task::skewness) return options;
  for (Weights& weights : options.weights) weights = random() % 3 ? Weights(random() % 5) : Weights::absent;
  return options;
}

void test_random_problems(const KernelSet& kernels) {
  // The first shapes reach split-K, several blocks and flushes, and partitions of the batch.
  std::vector<Shape> shapes{{1, 2, 0, 9001}, {1, 19, 3, 2500}, {300, 3, 0, 2},  {5, 130, 0, 20},
                            {1, 600, 0, 10}, {1, 300, 420, 9}, {3, 70, 9, 100}, {1, 45, 6, 1100},
                            {9, 5, 6, 101},  {7, 3, 0, 49}};
  for (int64_t row_count : {1, 2, 7, 16, 17, 33, 63, 64, 65, 131}) {
    for (int64_t dim : {1, 3, 8, 9, 17, 65, 70})
      shapes.push_back({1, row_count, row_count * dim % 3 ? 0 : 77 - row_count / 2, dim});
  }
  int seed = 0;
  for (const Shape& shape : shapes) {
    // Consecutive seeds cycle through the radial functions, and 5 is coprime to their number.
    for (int repeat = 0; repeat < 5; ++repeat, ++seed) {
      const auto check = repeat < 3 ? check_results<float> : check_results<double>;
      check(kernels, shape, make_random_options(Task::value_and_grad, seed), seed);
      if (shape.x_row_count >= 300) continue;  // the tasks share one schedule
      if (repeat == 0)
        check_results<double>(kernels, shape, make_random_options(Task::hessian_product, seed), seed);
      if (repeat % 2 && shape.y_row_count == 0)
        check(kernels, shape, make_random_options(Task::skewness, seed), seed);
    }
  }
}

// These are too slow for random options: several flushes of the gradient, and panels of long rows.
void test_large_problems(const KernelSet& kernels) {
  Options options;
  options.thread_count = 3;
  check_results<double>(kernels, {1, 2200, 0, 1}, options, 0);
  options.weights[0] = Weights::positive_with_masks;
  check_results<float>(kernels, {1, 114, 0, 2100}, options, 1);
}

// Wraps the int16 kernels to count the tiles that they compute.
struct TileCounter {
  static inline cpu::QuantizedKernels<float> kernels;
  static inline std::atomic<int> distance_tile_count, gradient_tile_count;

  static cpu::QuantizedKernels<float> wrap(const cpu::QuantizedKernels<float>& wrapped) {
    cpu::QuantizedKernels<float> wrapper = kernels = wrapped;
    wrapper.sum_pairs = [](const auto& params, const auto& rows, const auto& columns, bool needs_derivatives,
                           auto& tile, double& sum) {
      ++distance_tile_count;
      kernels.sum_pairs(params, rows, columns, needs_derivatives, tile, sum);
    };
    wrapper.add_gradients = [](const auto& params, const auto& rows, const auto& columns, float factor,
                               double max_variance, const auto& tile) {
      const bool is_accepted = kernels.add_gradients(params, rows, columns, factor, max_variance, tile);
      gradient_tile_count += is_accepted;
      return is_accepted;
    };
    return wrapper;
  }
};

void test_quantized_tiles(KernelSet counting_kernels) {
  const cpu::QuantizedKernels<float> wrapper = TileCounter::wrap(*counting_kernels.pair_sum32.quantized);
  counting_kernels.pair_sum32.quantized = &wrapper;
  const Shape shapes[] = {{1, 457, 0, 53},  {1, 500, 0, 99},  {1, 300, 289, 80},
                          {2, 400, 0, 100}, {1, 273, 0, 259}, {1, 710, 0, 40}};
  for (int seed = 0; seed < kRadialFunctionCount; ++seed) {
    Options options;
    options.radial_function = RadialFunctionKind(seed);
    options.thread_count = 1 + seed;
    options.has_element_coefficients = true;
    // As in the statistics, the constant is as large as the pairs' term, which allows smaller problems.
    options.constant = 0.5 * shapes[seed].x_row_count * shapes[seed].x_row_count;
    options.weights[0] = seed == 3 ? Weights::masks : seed == 5 ? Weights::positive : Weights::absent;
    options.needs_grad[1] = seed != 2;
    TestCase<float> test_case(shapes[seed], options, seed);
    // A pair of equal rows sends its tile to direct differences, among tiles in int16.
    const int64_t dim = shapes[seed].dim;
    if (seed == 4) std::copy_n(&test_case.rows[0][0], dim, &test_case.rows[0][100 * dim]);
    test_case.run(counting_kernels);
    expect(test_case.matches_reference(), "int16 results", seed);

    expect(TileCounter::distance_tile_count.exchange(0) >= 10, "distances in int16", seed);
    expect(TileCounter::gradient_tile_count.exchange(0) >= 10, "gradients in int16", seed);
  }
}

void test_interrupt(const KernelSet& kernels) {
  const cpu::InterruptCheck stop_at_once{[] { return true; }, {}};
  // Round robin, split-K, and a partition of the batch with small and with large elements.
  for (const Shape shape :
       {Shape{1, 2000, 0, 2}, Shape{1, 60, 0, 4000}, Shape{1000, 30, 0, 2}, Shape{2, 1500, 0, 2}}) {
    for (const int thread_count : {1, 2}) {
      Options options;
      options.thread_count = thread_count;
      TestCase<float> test_case(shape, options, 0);
      // With two threads, the other one may finish all the work before the calling thread polls.
      expect(!test_case.run(kernels, stop_at_once) || thread_count > 1, "interrupt", shape.x_row_count);
    }
  }
}

template <class T>
void test_overflowing_distance_gives_nan(const KernelSet& kernels) {
  Options options;
  options.radial_function = RadialFunctionKind::negative_distance;
  for (const Shape shape : {Shape{2, 70, 5, 3}, Shape{2, 70, 5, 20}, Shape{2, 4, 3, 100}}) {
    TestCase<T> test_case(shape, options, 0);
    test_case.rows[0][0] = sizeof(T) == 4 ? 1e20 : 1e152;
    test_case.run(kernels);
    expect(std::isnan(test_case.get_value(0)) && std::isfinite(test_case.get_value(1)), "NaN on overflow");
  }
}

void test_unsupported_arguments_throw(const KernelSet& kernels) {
  std::vector<Options> cases(5);
  for (Options& options : cases) options.task = Task::hessian_product;
  cases[0].radial_function = RadialFunctionKind::laplacian;
  cases[1].radial_function = RadialFunctionKind::gaussian;
  cases[2].has_element_coefficients = true;
  cases[3].weights[0] = cases[4].weights[0] = Weights::positive;
  cases[4].task = Task::skewness;
  for (size_t index = 0; index < cases.size(); ++index) {
    TestCase<double> test_case({1, 3, 0, 2}, cases[index], 0);
    if (index == 1) test_case.problem.parameters.first[0] = 0.5;
    try {
      test_case.run(kernels);
      expect(false, "std::invalid_argument", index);
    } catch (const std::invalid_argument&) {
    }
  }
}

void test_inference_kernels(const cpu::InferenceKernels& kernels) {
  for (int seed = 0; seed < 12; ++seed) {
    expect(check_quadratic_forms(kernels, seed), "quadratic forms", seed);
    expect(check_whitening<float>(kernels, seed) && check_whitening<double>(kernels, seed), "whitening",
           seed);
  }
}

}  // namespace

// Tests the instruction set that the first argument names, or all of them.
int main(int argument_count, char** arguments) {
  for (const auto& [name, kernels] : cpu::get_instruction_sets()) {
    if (argument_count > 1 && name != arguments[1]) continue;
    test_random_problems(kernels);
    test_large_problems(kernels);
    if (kernels.pair_sum32.quantized) test_quantized_tiles(kernels);
    test_interrupt(kernels);
    test_overflowing_distance_gives_nan<float>(kernels);
    test_overflowing_distance_gives_nan<double>(kernels);
    test_unsupported_arguments_throw(kernels);
    test_inference_kernels(*kernels.inference);
    std::printf("checked %s\n", name.c_str());
  }
  return failure_count != 0;
}
