# Chooses the GPUs to build for, from the first of these that says anything: CMAKE_CUDA_ARCHITECTURES, CUDAARCHS,
# TORCH_CUDA_ARCH_LIST, the GPUs in this machine, and a list of common ones.

# Turns torch's notation ("8.0 9.0+PTX", "Ampere") into CMake's ("80-real;90").
function(convert_torch_notation text result)
  # The names of torch.utils.cpp_extension, and two of torch's CMake build. A name precedes any prefix of it.
  foreach(definition IN ITEMS
      "Kepler+Tesla=3.7" "Kepler=3.5+PTX" "Maxwell+Tegra=5.3" "Maxwell=5.0 5.2+PTX" "Pascal=6.0 6.1+PTX"
      "Volta+Tegra=7.2" "Volta=7.0+PTX" "Turing=7.5+PTX" "Ampere+Tegra=8.7" "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX"
      "Hopper=9.0+PTX" "Blackwell+Tegra=11.0" "Blackwell=10.0 10.3 12.0 12.1+PTX" "Rubin=10.7+PTX"
      "All=all" "Auto=native")
    string(REGEX MATCH "^(.*)=(.*)$" match "${definition}")
    string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" text "${text}")
  endforeach()
  string(REGEX REPLACE "[ ,;\n]+" ";" entries "${text}")
  list(REMOVE_ITEM entries "")
  list(TRANSFORM entries REPLACE "^([0-9]+)\\.([0-9][af]?)$" "\\1\\2-real")
  list(TRANSFORM entries REPLACE "^([0-9]+)\\.([0-9][af]?)(\\+PTX)+$" "\\1\\2")
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

# Keeps the entries whose number is in `supported`.
function(filter_supported supported entries result)
  list(JOIN supported "|" numbers)
  list(FILTER entries INCLUDE REGEX "^(${numbers})[af]?(-real|-virtual)?$")
  list(REMOVE_DUPLICATES entries)
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

# Expands "all" or "all-major" as nvcc does: machine code for each architecture, or for the oldest one and each
# major one, plus PTX for the newest major one. nvcc's own expansion may include architectures outside `supported`.
function(expand_keyword keyword supported result)
  set(majors "${supported}")
  list(FILTER majors INCLUDE REGEX "0$")
  list(GET majors -1 newest_major)
  set(entries "${supported}")
  if(keyword STREQUAL "all-major")
    list(GET supported 0 oldest)
    set(entries ${oldest} ${majors})
  endif()
  list(TRANSFORM entries APPEND "-real")
  set(${result} ${entries} ${newest_major}-virtual PARENT_SCOPE)
endfunction()

# Lists the GPUs in this machine, or common ones if there is none, plus PTX for the newest.
function(detect_architectures supported result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE gpus ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" gpus "${gpus}")
  convert_torch_notation("${gpus}" gpus)
  list(REMOVE_DUPLICATES gpus)
  filter_supported("${supported}" "${gpus}" entries)
  # A GPU that is newer than nvcc runs the PTX.
  if(NOT entries OR NOT entries STREQUAL gpus)
    filter_supported("${supported}" "${entries};75-real;80-real;90-real;100-real;120-real" entries)
  endif()
  list(SORT entries COMPARE NATURAL)
  list(TRANSFORM entries REPLACE "-real" "" AT -1)
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

# Sets `result` to a value for CMAKE_CUDA_ARCHITECTURES, and `names` to text such as "sm_80 sm_90a compute_90".
function(choose_cuda_architectures nvcc result names)
  execute_process(COMMAND ${nvcc} --list-gpu-arch OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" supported "${listing}")
  list(FILTER supported EXCLUDE REGEX "^[0-6].$")  # Kernel arguments are __grid_constant__, which needs sm_70.
  list(SORT supported COMPARE NATURAL)

  set(requested "${CMAKE_CUDA_ARCHITECTURES}")
  if(NOT requested)
    set(requested "$ENV{CUDAARCHS}")
  endif()
  if(NOT requested)
    convert_torch_notation("$ENV{TORCH_CUDA_ARCH_LIST}" requested)
  endif()

  if(NOT requested OR requested STREQUAL "native")
    detect_architectures("${supported}" entries)
  elseif(requested MATCHES "^all(-major)?$")
    expand_keyword(${requested} "${supported}" entries)
  else()
    filter_supported("${supported}" "${requested}" entries)
    list(REMOVE_ITEM requested ${entries} "")
    if(NOT entries)
      message(FATAL_ERROR
        "cwkernels cannot be built for the CUDA architectures '${requested}'; choose from ${supported}")
    elseif(requested)
      # Container images set long lists that were written for other toolkits.
      message(WARNING
        "cwkernels: leaving out the CUDA architectures '${requested}', as they are not among ${supported}")
    endif()
  endif()

  # sm_90a, the only target with wgmma, replaces sm_90 if it is requested. It is not the default because no GPU has
  # run those kernels. PTX for 9.0 is compute_90, because no later GPU can load compute_90a.
  set(real "${entries}")
  list(FILTER real EXCLUDE REGEX "-virtual")
  list(TRANSFORM real REPLACE "-real" "")
  if("90a" IN_LIST real)
    list(REMOVE_ITEM real 90)
  endif()
  list(REMOVE_DUPLICATES real)
  set(virtual "${entries}")
  list(FILTER virtual EXCLUDE REGEX "-real")
  list(TRANSFORM virtual REPLACE "-virtual" "")
  list(TRANSFORM virtual REPLACE "^90[af]$" "90")
  list(REMOVE_DUPLICATES virtual)

  # A number without a suffix gives machine code and PTX from one compilation.
  set(architectures "")
  foreach(number IN LISTS real virtual)
    if(NOT number IN_LIST virtual)
      list(APPEND architectures ${number}-real)
    elseif(NOT number IN_LIST real)
      list(APPEND architectures ${number}-virtual)
    else()
      list(APPEND architectures ${number})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${result} "${architectures}" PARENT_SCOPE)

  list(TRANSFORM real PREPEND "sm_")
  list(TRANSFORM virtual PREPEND "compute_")
  string(JOIN " " text ${real} ${virtual})
  set(${names} "${text}" PARENT_SCOPE)
endfunction()
