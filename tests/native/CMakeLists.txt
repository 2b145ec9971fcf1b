# The CPU backend without Python, for sanitizers and for other processors under emulation.
cmake_minimum_required(VERSION 3.24)
project(cwkernels_native_check LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)

include(../../cmake/cpu.cmake)
find_package(Threads REQUIRED)
add_executable(check check.cpp reference.cpp)
# The reference is not under test, and instrumented it takes far longer than the kernels.
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
target_link_libraries(check PRIVATE cw_cpu Threads::Threads)

# A test that runs one instruction set names it in ONLY_INSTRUCTION_SET, which saves compiling the others' kernels.
if(ONLY_INSTRUCTION_SET)
  foreach(name baseline avx2 avx512 neon)
    if(TARGET cw_${name} AND NOT name STREQUAL ONLY_INSTRUCTION_SET)
      set_target_properties(cw_${name} PROPERTIES SOURCES unchecked_kernels.cpp)
    endif()
  endforeach()
endif()

# Few machines have AVX-512 with VNNI. This runs the same code at its vector width, in place of the baseline.
if(GENERIC_64_BYTE_VECTORS AND TARGET cw_baseline)
  target_compile_definitions(cw_baseline PRIVATE CW_GENERIC_64_BYTE_VECTORS)
  target_compile_options(cw_baseline PRIVATE -Wno-psabi)
endif()
