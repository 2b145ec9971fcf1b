# Finds nvcc and checks that it works on this machine. enable_language(CUDA) cannot do that: its failure is fatal.

# Builds a small program with the host compiler and the flags that enable_language(CUDA) takes. Sets `result` to
# the first error message, or to "" on success.
function(try_cuda_compiler nvcc result)
  set(flags "$ENV{CUDAFLAGS}")
  if(DEFINED CMAKE_CUDA_FLAGS)
    set(flags "${CMAKE_CUDA_FLAGS}")
  endif()
  separate_arguments(flags NATIVE_COMMAND "${flags}")
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    list(APPEND flags "-ccbin=$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
  endif()

  # nvcc can accept a host compiler's version and still fail to parse its standard library, hence the headers.
  set(directory ${CMAKE_CURRENT_BINARY_DIR}/cuda_probe)
  file(WRITE ${directory}/probe.cu [[
#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <optional>
#include <string>
__global__ void do_nothing() {}
int main() { do_nothing<<<1, 1>>>(); }
]])
  execute_process(COMMAND ${nvcc} -std=c++17 ${flags} probe.cu -o probe WORKING_DIRECTORY ${directory}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)

  set(error "")
  if(NOT status EQUAL 0)
    message(STATUS "cwkernels: ${nvcc} failed on ${directory}/probe.cu:\n${output}")
    string(REGEX MATCH "(error|fatal) *: [^\n]*" error "${output}")
    if(error STREQUAL "")
      string(STRIP "exit status ${status} ${output}" error)
    endif()
  endif()
  set(${result} "${error}" PARENT_SCOPE)
endfunction()

# Sets CMAKE_CUDA_COMPILER. Sets `result` to the reason why it cannot build the kernels, or to "" if it can.
function(find_cuda_compiler result)
  if(NOT CMAKE_CUDA_COMPILER AND NOT "$ENV{CUDACXX}" STREQUAL "")
    set(CMAKE_CUDA_COMPILER $ENV{CUDACXX})
  endif()
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  set(nvcc ${CMAKE_CUDA_COMPILER})
  set(CMAKE_CUDA_COMPILER ${nvcc} PARENT_SCOPE)
  if(NOT nvcc)
    set(${result} "nvcc was not found (put it on PATH, or set CUDA_HOME)" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  set(reason "")
  if(NOT banner MATCHES "release ([0-9.]+)")
    set(reason "${nvcc} --version reports no nvcc release (set CUDACXX to a working nvcc)")
  elseif(CMAKE_MATCH_1 VERSION_LESS 12)
    set(reason "${nvcc} is release ${CMAKE_MATCH_1}, and 12.0 or later is required (set CUDA_HOME to a newer toolkit)")
  else()
    set(release ${CMAKE_MATCH_1})
    try_cuda_compiler(${nvcc} error)
    if(NOT error STREQUAL "")
      string(CONCAT reason "nvcc ${release} failed on a test program with '${error}' "
        "(if it rejects the host compiler, set CUDAHOSTCXX to one that it supports)")
    endif()
  endif()
  set(${result} "${reason}" PARENT_SCOPE)
endfunction()
