cmake_minimum_required(VERSION 3.18)
project(shardloader LANGUAGES CXX)

option(SHARDLOADER_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The module is top-level: Ray puts the driver's folder on its workers' path, where a checkout's
# workers/ would hide a compiled module installed inside that package.
nanobind_add_module(_shardloader_native NOMINSIZE NB_SUPPRESS_WARNINGS
  workers/native/arrays.cpp
  workers/native/crc32c.cpp
  workers/native/frames.cpp
  workers/native/lines.cpp
  workers/native/module.cpp
  workers/native/payloads.cpp
  workers/native/permutation.cpp
  workers/native/protobuf.cpp
  workers/native/records.cpp
  workers/native/tar.cpp)

target_compile_options(_shardloader_native PRIVATE -Wall -Wextra -Wconversion -Wshadow)
if(SHARDLOADER_WERROR)
  target_compile_options(_shardloader_native PRIVATE -Werror)
endif()

install(TARGETS _shardloader_native LIBRARY DESTINATION .)
