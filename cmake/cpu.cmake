# Defines cw_cpu, the CPU backend. It needs neither Python nor torch, so native tests can link it too.
set(cpu_sources ${CMAKE_CURRENT_LIST_DIR}/../csrc/cpu)

add_library(cw_cpu STATIC ${cpu_sources}/run.cpp ${cpu_sources}/instruction_sets.cpp ${cpu_sources}/run_inference.cpp)

function(add_instruction_set name)
  add_library(cw_${name} OBJECT ${cpu_sources}/kernels/kernel_set.cpp ${cpu_sources}/kernels/inference_kernels.cpp)
  target_compile_definitions(cw_${name} PRIVATE CW_ISA=${name})
  target_compile_options(cw_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(cw_cpu PRIVATE $<TARGET_OBJECTS:cw_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
else()
  add_instruction_set(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mfma)
endif()
