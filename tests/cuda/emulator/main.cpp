// Runs one problem through csrc/cuda/host/launch.h. ../emulation.py writes the input and reads the output.
//
// Arguments: name=integer, where a name that starts with "plan." is a member of PlanOptions.
// Input: cancellation_tolerance, the radial parameters and the coefficients as doubles, then x, y and their
// weights. Output: a line of JSON, then the value and the required gradients.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "cuda/host/launch.h"
#include "cuda_runtime.h"

using namespace cw;
using simt::gpu;

namespace {

using Arguments = std::map<std::string, int64_t>;

void read_input(void* target, size_t bytes) {
  simt::require(std::fread(target, 1, bytes, stdin) == bytes, "unexpected end of input");
}

// Device memory that starts as NaN and ends at ASan's red zone. It has no more alignment than its element
// size.
class DeviceBuffer {
 public:
  DeviceBuffer(size_t element_count, size_t element_bytes)
      : is_null_(element_count == 0),
        bytes_(gpu.runs_kernels ? element_count * element_bytes : 0),
        offset_(element_bytes % 256) {
    simt::require(posix_memalign(&memory_, 256, offset_ + bytes_) == 0, "out of memory");
    std::memset(get_storage(), 0xff, bytes_);
  }
  ~DeviceBuffer() { std::free(memory_); }

  void* get_address() const { return is_null_ ? nullptr : get_storage(); }
  void read_from_input() const { read_input(get_storage(), bytes_); }
  void write_to_output() const { std::fwrite(get_storage(), 1, bytes_, stdout); }

 private:
  void* get_storage() const { return static_cast<char*>(memory_) + offset_; }

  const bool is_null_;
  const size_t bytes_, offset_;
  void* memory_;
};

// Only the kernels of the emulated GPU's MMA instruction have a name, so a launch of another one fails.
std::map<simt::Function, std::string> get_kernel_names(const Problem& problem) {
  const auto mma = gpu.has_warpgroup_mma ? cuda::MmaKind::warpgroup : cuda::MmaKind::warp;
  return {
      {cuda::get_simt_small_dim_kernel(problem.dtype, problem.dim).function, "simt_small_dim"},
      {cuda::get_simt_tiled_kernel(problem.dtype).function, "simt_tiled"},
      {cuda::get_center_kernel().function, "compute_centers"},
      {cuda::get_pack_kernel().function, "pack_rows"},
      {cuda::get_fused_kernel(mma, problem.dim).function, "fused"},
      {cuda::get_unfused_derivatives_kernel(mma).function, "unfused_derivatives"},
      {cuda::get_split_k_reduce_kernel().function, "split_k_reduce"},
      {cuda::get_unfused_gradient_kernel(mma).function, "unfused_gradient"},
      {cuda::get_combine_splits_kernel(problem.dtype).function, "combine_splits"},
  };
}

void print_counts(const char* key, const std::map<std::string, int64_t>& counts) {
  std::printf(R"(, "%s": {)", key);
  const char* separator = "";
  for (const auto& [name, count] : counts) {
    std::printf(R"(%s"%s": %ld)", std::exchange(separator, ", "), name.c_str(), count);
  }
  std::printf("}");
}

void print_report(const Problem& problem, const cuda::Plan& plan) {
  const auto names = get_kernel_names(problem);
  std::map<std::string, int64_t> launch_counts, block_counts;
  for (const auto& launch : gpu.launches) {
    ++launch_counts[names.at(launch.function)];
    block_counts[names.at(launch.function)] += launch.block_count;
  }
  std::printf(R"({"workspace_bytes": %ld, "mma_count": %ld, "fallback_count": %ld, )"
              R"("bank_conflict_count": %ld, "query_count": %d, "thread_count": %d, "shared_bytes": %d)",
              plan.workspace_bytes, simt::counters.mma_count, simt::counters.reduction_count / 2,
              simt::counters.bank_conflict_count, gpu.query_count, plan.pair_kernel.thread_count,
              plan.pair_kernel.shared_bytes);
  print_counts("launch_counts", launch_counts);
  print_counts("block_counts", block_counts);
  std::puts("}");
}

void configure_gpu(const Arguments& arguments) {
  const auto get_int = [&](const char* name) { return int(arguments.at(name)); };
  gpu = {get_int("architecture"),
         get_int("code_architecture"),
         get_int("has_warpgroup_mma") != 0,
         get_int("sm_count"),
         get_int("blocks_per_sm"),
         get_int("shared_bytes"),
         cudaError_t(get_int("load_error")),
         get_int("has_old_driver") != 0,
         get_int("runs_kernels") != 0,
         unsigned(get_int("seed"))};
  simt::adder = {get_int("adder_term_count"), get_int("adder_bit_count")};
}

Problem read_problem(const Arguments& arguments) {
  Problem problem{Pairing(arguments.at("pairing")),
                  Dtype(arguments.at("dtype")),
                  arguments.at("batch_size"),
                  arguments.at("x_row_count"),
                  arguments.at("y_row_count"),
                  arguments.at("dim"),
                  RadialFunctionKind(arguments.at("radial_function")),
                  {int(arguments.at("parameter_count"))}};
  problem.has_float64_value = arguments.at("has_float64_value");
  problem.is_nonnegative = arguments.at("is_nonnegative");
  read_input(&problem.cancellation_tolerance, sizeof(double));
  for (int index = 0; index < problem.parameters.count; ++index) {
    read_input(problem.parameters.first + index, sizeof(double));
    read_input(problem.parameters.second + index, sizeof(double));
  }
  if (!arguments.at("has_device_coefficients")) read_input(&problem.coefficients, sizeof(Coefficients));
  return problem;
}

cuda::PlanOptions get_plan_options(const Arguments& arguments) {
  const std::string prefix = "plan.";
  cuda::PlanOptions options;
  for (const auto& [name, value] : arguments) {
    if (name.rfind(prefix, 0) == 0) cuda::set_plan_option(options, name.substr(prefix.size()), value);
  }
  return options;
}

void emulate_call(const Arguments& arguments) {
  configure_gpu(arguments);
  const Problem problem = read_problem(arguments);
  const size_t input_bytes = arguments.at("input_bytes"), result_bytes = input_bytes == 8 ? 8 : 4;
  const size_t x_row_count = problem.batch_size * problem.x_row_count;
  const size_t y_row_count = problem.batch_size * problem.y_row_count;
  const bool needs_grad_x = arguments.at("needs_grad_x"), needs_grad_y = arguments.at("needs_grad_y");
  const DeviceBuffer coefficients(arguments.at("has_device_coefficients") * problem.batch_size,
                                  sizeof(Coefficients));
  const DeviceBuffer x(x_row_count * problem.dim, input_bytes), y(y_row_count * problem.dim, input_bytes);
  const DeviceBuffer x_weights(arguments.at("has_x_weights") * x_row_count, result_bytes);
  const DeviceBuffer y_weights(arguments.at("has_y_weights") * y_row_count, result_bytes);
  const DeviceBuffer value(problem.batch_size, problem.has_float64_value ? 8 : result_bytes);
  const DeviceBuffer grad_x(needs_grad_x * x_row_count * problem.dim, result_bytes);
  const DeviceBuffer grad_y(needs_grad_y * y_row_count * problem.dim, result_bytes);
  for (const DeviceBuffer* buffer : {&coefficients, &x, &y, &x_weights, &y_weights})
    buffer->read_from_input();

  const cuda::Plan plan =
      cuda::make_plan(problem, needs_grad_x, needs_grad_y, simt::kDevice, get_plan_options(arguments));
  const DeviceBuffer workspace(plan.workspace_bytes / 256, 256);
  gpu.query_count = 0;
  cuda::launch_reduction(plan,
                         {x.get_address(), y.get_address(), value.get_address(), grad_x.get_address(),
                          grad_y.get_address(), x_weights.get_address(), y_weights.get_address(),
                          static_cast<const Coefficients*>(coefficients.get_address())},
                         workspace.get_address(), simt::kStream);

  print_report(problem, plan);
  for (const DeviceBuffer* buffer : {&value, &grad_x, &grad_y}) buffer->write_to_output();
}

}  // namespace

int main(int argc, char** argv) {
  Arguments arguments;
  for (int index = 1; index < argc; ++index) {
    const std::string argument = argv[index];
    const size_t separator = argument.find('=');
    arguments[argument.substr(0, separator)] = std::stoll(argument.substr(separator + 1));
  }
  try {
    emulate_call(arguments);
    return 0;
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "invalid_argument: %s\n", error.what());
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "runtime_error: %s\n", error.what());
  }
  return 2;
}
