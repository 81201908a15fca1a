# Builds a library for each operation and each instruction set of this processor family. An
# operation is a folder with a kernel.cc. Without a suitable compiler the build succeeds and
# produces nothing, and seqkit runs on plain JAX.
#
# With SEQKIT_BUILD_FOR=host in the environment, it builds only the fastest instruction set of this
# CPU and the portable fallback. That is quicker, but a poor choice for a wheel or a container image.
cmake_minimum_required(VERSION 3.20)
project(seqkit NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "There is no C++ compiler, so the native kernels are left out.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads)
find_package(Python COMPONENTS Interpreter REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_INCLUDES ${CMAKE_CURRENT_SOURCE_DIR} ${JAXLIB}/include)
check_cxx_source_compiles("#include <xla/ffi/api/c_api.h>\n#include <core/product.h>\nint main() {}" WORKS)
if(NOT WORKS OR WIN32)
  message(WARNING "The native kernels need GCC or Clang, and jaxlib's headers. They are left out.")
  return()
endif()

# These make GCC interleave independent chains of arithmetic, which Clang does by default.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_library(core OBJECT core/ffi.cc core/plan.cc)
target_include_directories(core SYSTEM PRIVATE ${JAXLIB}/include)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86)
check_cxx_symbol_exists(__aarch64__ "" IS_ARM)
set(INSTRUCTION_SETS portable)
set(FLAGS_portable -DSEQKIT_PORTABLE)
set(FLAGS_avx2 -mavx2 -mfma)
set(FLAGS_avx512 ${FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(FLAGS_avx512bf16 ${FLAGS_avx512} -mavx512bf16)
if(IS_ARM)
  list(APPEND INSTRUCTION_SETS neon)
elseif(IS_X86)
  list(APPEND INSTRUCTION_SETS avx2 avx512)
  set(CMAKE_REQUIRED_FLAGS -mavx512bf16)
  check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }" KNOWS_BF16)
  if(KNOWS_BF16)
    target_compile_definitions(core PRIVATE SEQKIT_KNOWS_BF16)
    list(APPEND INSTRUCTION_SETS avx512bf16)
  endif()
endif()

set(BUILD_FOR "$ENV{SEQKIT_BUILD_FOR}")
if(NOT BUILD_FOR MATCHES "^(|all|host)$")
  message(FATAL_ERROR "SEQKIT_BUILD_FOR is '${BUILD_FOR}'. Unset it, or use 'all' or 'host'.")
elseif(BUILD_FOR STREQUAL "host" AND IS_X86)
  # The CPU is checked again when a library is loaded, so another machine falls back safely.
  set(CMAKE_REQUIRED_FLAGS -march=native)
  check_cxx_symbol_exists(__AVX2__ "" HOST_HAS_avx2)
  check_cxx_symbol_exists(__AVX512VL__ "" HOST_HAS_avx512)
  check_cxx_symbol_exists(__AVX512BF16__ "" HOST_HAS_avx512bf16)
  foreach(name ${INSTRUCTION_SETS})
    if(HOST_HAS_${name})
      set(INSTRUCTION_SETS portable ${name})
    endif()
  endforeach()
endif()
message(STATUS "Instruction sets: ${INSTRUCTION_SETS}")

file(GLOB KERNELS CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */kernel.cc)
foreach(kernel ${KERNELS})
  cmake_path(GET kernel PARENT_PATH operation)
  # An operation's other files are compiled once, for the baseline instruction set.
  file(GLOB common CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${operation}/*.cc)
  list(REMOVE_ITEM common ${kernel})
  set(parts core)
  if(common)
    add_library(${operation}_common OBJECT ${common})
    list(APPEND parts ${operation}_common)
  endif()
  foreach(name ${INSTRUCTION_SETS})
    add_library(${operation}_${name} MODULE ${kernel})
    target_compile_options(${operation}_${name} PRIVATE ${FLAGS_${name}})
    target_link_libraries(${operation}_${name} PRIVATE ${parts} Threads::Threads)
    install(TARGETS ${operation}_${name} DESTINATION seqkit/kernels)
  endforeach()
endforeach()
