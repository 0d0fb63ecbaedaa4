cmake_minimum_required(VERSION 3.24)
project(hptio LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Off for users: a newer compiler's new warning must not stop an install.
option(HPTIO_WERROR "Treat compiler warnings as errors" OFF)
set(warnings -Wall -Wextra -Wshadow $<$<BOOL:${HPTIO_WERROR}>:-Werror>)
# No fused multiply-add, so that every instruction set rounds alike. Nobody reads errno or the
# floating-point flags, and saying so lets loops with square roots and selects be vectorised.
set(arithmetic -ffp-contract=off -fno-math-errno -fno-trapping-math)

# MSVC cannot give one function an instruction set, and GCC does not align Windows' stack for AVX.
if(WIN32 AND NOT (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 19))
  message(FATAL_ERROR "On Windows, hptio needs Clang 19 or later. Install Visual Studio's Clang tools, "
    "and set CMAKE_GENERATOR_TOOLSET=ClangCL")
endif()
if(MSVC)  # clang-cl, to which a plain -Wall means every warning.
  list(TRANSFORM warnings REPLACE "^-Wall$" /W4)
  list(TRANSFORM arithmetic PREPEND /clang:)
endif()

file(GLOB native_sources CONFIGURE_DEPENDS native/*/*.cpp)
list(FILTER native_sources EXCLUDE REGEX "/native/bindings/")
add_library(hptio_native STATIC ${native_sources})
target_include_directories(hptio_native PUBLIC native)
find_package(Threads REQUIRED)
target_link_libraries(hptio_native PUBLIC Threads::Threads)
target_compile_options(hptio_native PRIVATE ${warnings} ${arithmetic})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS native/bindings/*.cpp)
# A domain of its own keeps its translation of exceptions from other extensions.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN hptio ${binding_sources})
target_link_libraries(_core PRIVATE hptio_native)
target_compile_options(_core PRIVATE ${warnings})
install(TARGETS _core LIBRARY DESTINATION hptio/runtime)
