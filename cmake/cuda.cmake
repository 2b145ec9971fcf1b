# Adds the CUDA backend to _C, or says why not. It needs the toolkit, but neither a GPU nor a CUDA build of torch.
set(CW_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if a working nvcc is found), ON or OFF")
string(TOUPPER "${CW_CUDA}" cuda_mode)
if(NOT cuda_mode MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "CW_CUDA must be AUTO, ON or OFF, got '${CW_CUDA}'")
elseif(cuda_mode STREQUAL "OFF")
  set(reason "CW_CUDA=OFF was set")
  set(log_level STATUS)
else()
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_compiler.cmake)
  find_cuda_compiler(reason)
  set(log_level WARNING)
endif()

if(NOT reason STREQUAL "")
  if(cuda_mode STREQUAL "ON")
    message(FATAL_ERROR "CW_CUDA is ON, but ${reason}")
  endif()
  message(${log_level} "cwkernels: only the CPU kernels are built, because ${reason}")
  # pip hides the output of a successful build, so the extension keeps the reason for its error message. A compile
  # definition cannot hold every character of nvcc's output: CMake drops one with a '#' and splits one at a ';'.
  string(REGEX REPLACE "[^-A-Za-z0-9_.,:!'()/+=@~]+" " " reason "${reason}")
  target_compile_definitions(_C PRIVATE "CW_CUDA_UNAVAILABLE_REASON=\"${reason}\"")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
choose_cuda_architectures(${CMAKE_CUDA_COMPILER} CMAKE_CUDA_ARCHITECTURES architecture_names)
message(STATUS "cwkernels: building the CUDA kernels for ${architecture_names}")

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Linked in and hidden, the runtime cannot clash with torch's, whatever its version.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

# Host code that needs no CUDA header is in .cpp files, which are compiled once instead of once per architecture.
set(cuda_directory ${CMAKE_CURRENT_LIST_DIR}/../csrc/cuda)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${cuda_directory}/*.cu ${cuda_directory}/*.cpp)
add_library(cw_cuda STATIC ${cuda_sources})
target_compile_definitions(cw_cuda PRIVATE "CW_CUDA_ARCHITECTURES=\"${architecture_names}\"")
target_compile_definitions(_C PRIVATE CW_WITH_CUDA)
target_link_libraries(_C PRIVATE cw_cuda)
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
