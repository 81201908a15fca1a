# Builds the kernel once for each instruction set of this processor family. Without a compiler that
# can, it builds nothing and succeeds, and seqkit runs on the scan.
cmake_minimum_required(VERSION 3.20)
project(seqkit NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "There is no C++ compiler, so the native kernel is left out.")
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
check_cxx_source_compiles("#include <xla/ffi/api/c_api.h>\n#include <product.h>\nint main() {}" WORKS)
if(NOT WORKS OR WIN32)
  message(WARNING "The native kernel needs GCC or Clang, and jaxlib's headers. It is left out.")
  return()
endif()

# This has GCC interleave the gates' long chains of arithmetic, as Clang does unasked.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

# These use only the instructions that every processor of the family has.
add_library(common OBJECT ffi.cc plan.cc)
target_include_directories(common SYSTEM PRIVATE ${JAXLIB}/include)

function(add_kernel name)
  add_library(${name} MODULE layer.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE common Threads::Threads)
  install(TARGETS ${name} DESTINATION seqkit/rnn/backends/native)
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86)
check_cxx_symbol_exists(__aarch64__ "" IS_ARM)
add_kernel(portable -DSEQKIT_PORTABLE)
if(IS_ARM)
  add_kernel(neon)
elseif(IS_X86)
  set(AVX2 -mavx2 -mfma)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel(avx2 ${AVX2})
  add_kernel(avx512 ${AVX512})
  set(CMAKE_REQUIRED_FLAGS -mavx512bf16)
  check_cxx_source_compiles("int main() { return __builtin_cpu_supports(\"avx512bf16\"); }" KNOWS_BF16)
  if(KNOWS_BF16)
    target_compile_definitions(common PRIVATE SEQKIT_KNOWS_BF16)
    add_kernel(avx512bf16 ${AVX512} -mavx512bf16)
  endif()
endif()
