// The extension cwkernels._C. It reads only the addresses of tensors; cwkernels/backends/native.py checks the
// rest.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "cpu/instruction_sets.h"
#include "cpu/run_inference.h"
#include "cpu/torch_pool.h"
#ifdef CW_WITH_CUDA
#include "cuda/host/launch.h"
#endif

namespace py = pybind11;
using namespace cw;
using namespace py::literals;

namespace {

using CoefficientArray = std::array<double, sizeof(Coefficients) / sizeof(double)>;

RadialFunctionKind find_radial_function(const std::string& name) {
#define CW_CASE(kind) \
  if (name == #kind) return RadialFunctionKind::kind;
  CW_FOR_EACH_RADIAL_FUNCTION(CW_CASE)
#undef CW_CASE
  throw std::invalid_argument("csrc/radial_functions.h has no function named " + name);
}

RadialParameters<double> make_parameters(const std::vector<std::array<double, 2>>& parameters) {
  if (parameters.size() > kMaxParameterCount) {
    throw std::invalid_argument("a radial function takes at most " + std::to_string(kMaxParameterCount) +
                                " pairs of parameters");
  }
  RadialParameters<double> arrays{int(parameters.size()), {}, {}};
  for (size_t index = 0; index < parameters.size(); ++index) {
    arrays.first[index] = parameters[index][0];
    arrays.second[index] = parameters[index][1];
  }
  return arrays;
}

Problem make_problem(Pairing pairing, Dtype dtype, int64_t batch_size, int64_t x_row_count,
                     int64_t y_row_count, int64_t dim, const std::string& radial_function,
                     const std::vector<std::array<double, 2>>& parameters, double cancellation_tolerance,
                     const CoefficientArray& coefficients, bool has_float64_value, bool is_nonnegative) {
  return {pairing,
          dtype,
          batch_size,
          x_row_count,
          y_row_count,
          dim,
          find_radial_function(radial_function),
          make_parameters(parameters),
          cancellation_tolerance,
          __builtin_bit_cast(Coefficients, coefficients),
          has_float64_value,
          is_nonnegative,
          {}};
}

// Addresses are taken here, not in Python, so that the call itself keeps every tensor alive. torch.compile
// frees a frame's locals after their last use, which would come before the kernel's.
void* get_address(py::handle tensor) {
  static const py::handle method = py::str("data_ptr").release();
  return tensor.is_none() ? nullptr : reinterpret_cast<void*>(tensor.attr(method)().cast<uintptr_t>());
}

// `tensors` has a tensor or None for the first members of Buffers, in their order. The others are null.
Buffers get_buffers(const py::tuple& tensors) {
  std::array<void*, sizeof(Buffers) / sizeof(void*)> addresses{};
  for (size_t index = 0; index < tensors.size(); ++index) addresses.at(index) = get_address(tensors[index]);
  return __builtin_bit_cast(Buffers, addresses);
}

// Runs Python's signal handlers, and returns whether one of them raised an exception.
bool check_signals() {
  const py::gil_scoped_acquire acquired;
  return PyErr_CheckSignals() != 0;
}

void run_cpu(cpu::Task task, Problem problem, const py::tuple& tensors, size_t instruction_set) {
  problem.buffers = get_buffers(tensors);
  const cpu::KernelSet& kernels = cpu::get_instruction_sets().at(instruction_set).kernels;
  {
    const py::gil_scoped_release released;
    if (cpu::run(task, problem, kernels, cpu::get_torch_pool(), {check_signals})) return;
  }
  throw py::error_already_set();
}

const cpu::InferenceKernels& get_inference_kernels(size_t instruction_set) {
  return *cpu::get_instruction_sets().at(instruction_set).kernels.inference;
}

// The arguments are the members of QuadraticFormParams, with `sizes` from row_count to block_count.
void sum_quadratic_forms(const std::string& radial_function,
                         const std::vector<std::array<double, 2>>& parameters,
                         const std::array<int64_t, 5>& sizes, float mean_bit, py::handle rows,
                         py::handle assignments, py::handle sums, size_t instruction_set) {
  const cpu::QuadraticFormParams params{find_radial_function(radial_function),
                                        make_parameters(parameters).cast<float>(),
                                        sizes[0],
                                        sizes[1],
                                        sizes[2],
                                        sizes[3],
                                        sizes[4],
                                        mean_bit,
                                        static_cast<const float*>(get_address(rows)),
                                        static_cast<const uint32_t*>(get_address(assignments)),
                                        static_cast<double*>(get_address(sums))};
  const py::gil_scoped_release released;
  cpu::sum_quadratic_forms(params, get_inference_kernels(instruction_set), cpu::get_torch_pool());
}

// The arguments after batch_size are the members of WhiteningParams.
template <class T>
bool run_whitening(int64_t batch_size, int64_t row_count, int64_t dim, double variance_tolerance,
                   double mean_tolerance, py::handle input, py::handle whitened, py::handle inverse_factor,
                   py::handle grad_x, size_t instruction_set) {
  const auto get_pointer = [](py::handle tensor) { return static_cast<T*>(get_address(tensor)); };
  const cpu::WhiteningParams<T> params{row_count,
                                       dim,
                                       variance_tolerance,
                                       mean_tolerance,
                                       get_pointer(input),
                                       get_pointer(whitened),
                                       get_pointer(inverse_factor),
                                       get_pointer(grad_x)};
  const py::gil_scoped_release released;
  return cpu::run_whitening(params, batch_size, get_inference_kernels(instruction_set),
                            cpu::get_torch_pool());
}

#ifdef CW_WITH_CUDA
// `options` are members of cuda::PlanOptions.
cuda::Plan make_cuda_plan(const Problem& problem, bool needs_grad_x, bool needs_grad_y, int device,
                          const py::kwargs& options) {
  cuda::PlanOptions plan_options;
  for (const auto& option : options) {
    cuda::set_plan_option(plan_options, py::str(option.first), py::int_(options[option.first]));
  }
  return cuda::make_plan(problem, needs_grad_x, needs_grad_y, device, plan_options);
}

void run_cuda(const cuda::Plan& plan, const py::tuple& tensors, py::handle workspace, uintptr_t stream) {
  const Buffers buffers = get_buffers(tensors);
  void* const workspace_address = get_address(workspace);
  const py::gil_scoped_release released;
  cuda::launch_reduction(plan, buffers, workspace_address, stream);
}
#endif

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::enum_<Dtype>(module, "Dtype")
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64);
  py::enum_<Pairing>(module, "Pairing")
      .value("one_sample", Pairing::one_sample)
      .value("two_sample", Pairing::two_sample)
      .value("cross_only", Pairing::cross_only);
  py::enum_<cpu::Task>(module, "Task")
      .value("value_and_grad", cpu::Task::value_and_grad)
      .value("hessian_product", cpu::Task::hessian_product)
      .value("skewness", cpu::Task::skewness);
  py::class_<Problem>(module, "Problem")
      .def(py::init(&make_problem), py::kw_only(), "pairing"_a, "dtype"_a, "batch_size"_a, "x_row_count"_a,
           "y_row_count"_a, "dim"_a, "radial_function"_a, "parameters"_a, "cancellation_tolerance"_a,
           "coefficients"_a, "has_float64_value"_a, "is_nonnegative"_a);

#define CW_NAME(kind) #kind,
  module.attr("radial_functions") = std::vector<std::string>{CW_FOR_EACH_RADIAL_FUNCTION(CW_NAME)};
#undef CW_NAME

  py::list names;
  for (const auto& set : cpu::get_instruction_sets()) names.append(set.name);
  module.attr("instruction_sets") = names;

  module.def("run_cpu", run_cpu);
  module.def("sum_quadratic_forms", sum_quadratic_forms);
  module.def("run_whitening32", run_whitening<float>);
  module.def("run_whitening64", run_whitening<double>);

#ifdef CW_WITH_CUDA
  module.attr("cuda_architectures") = cuda::get_architectures();
  py::class_<cuda::Plan>(module, "CudaPlan")
      .def(py::init(&make_cuda_plan))
      .def_readonly("workspace_bytes", &cuda::Plan::workspace_bytes);
  module.def("run_cuda", run_cuda);
#else
  module.attr("cuda_architectures") = "";
  module.attr("cuda_unavailable_reason") = CW_CUDA_UNAVAILABLE_REASON;
#endif
}
