cmake_minimum_required(VERSION 3.18)
project(shardloader LANGUAGES CXX)

option(SHARDLOADER_WERROR "Treat compiler warnings as errors" OFF)
option(SHARDLOADER_JPEG "Decode JPEG with libjpeg-turbo, if its headers are found" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The module is top-level: Ray puts the driver's folder on its workers' path, where a checkout's
# workers/ would hide a compiled module installed inside that package.
nanobind_add_module(_shardloader_native NOMINSIZE NB_SUPPRESS_WARNINGS
  workers/native/arrays.cpp
  workers/native/arrays_module.cpp
  workers/native/crc32c.cpp
  workers/native/csv.cpp
  workers/native/files_module.cpp
  workers/native/frames.cpp
  workers/native/images/baseline_jpeg.cpp
  workers/native/images/colours.cpp
  workers/native/images/drawing.cpp
  workers/native/images/edits.cpp
  workers/native/images/huffman.cpp
  workers/native/images/idct.cpp
  workers/native/images/jpeg.cpp
  workers/native/images/libjpeg.cpp
  workers/native/images/module.cpp
  workers/native/images/render.cpp
  workers/native/images/resample.cpp
  workers/native/images/ycbcr.cpp
  workers/native/json_array.cpp
  workers/native/lines.cpp
  workers/native/mappings.cpp
  workers/native/module.cpp
  workers/native/packing.cpp
  workers/native/payloads.cpp
  workers/native/permutation.cpp
  workers/native/protobuf.cpp
  workers/native/records.cpp
  workers/native/rows.cpp
  workers/native/tar.cpp
  workers/native/tar_members.cpp
  workers/native/text_module.cpp
  workers/native/varints.cpp)

if(SHARDLOADER_JPEG)
  find_package(JPEG)
endif()
if(SHARDLOADER_JPEG AND JPEG_FOUND)
  # Plain libjpeg can't decode a region.
  include(CheckCXXSymbolExists)
  set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG)
  check_cxx_symbol_exists(jpeg_crop_scanline "cstdio;jpeglib.h" JPEG_IS_TURBO)
  if(JPEG_IS_TURBO)
    target_link_libraries(_shardloader_native PRIVATE JPEG::JPEG)
    target_compile_definitions(_shardloader_native PRIVATE SHARDLOADER_JPEG=1)
  endif()
endif()

# Fused multiply-adds would round an image's arithmetic differently from one CPU to another.
target_compile_options(_shardloader_native PRIVATE -ffp-contract=off -Wall -Wextra -Wconversion -Wshadow)
if(SHARDLOADER_WERROR)
  target_compile_options(_shardloader_native PRIVATE -Werror)
endif()

install(TARGETS _shardloader_native LIBRARY DESTINATION .)
install(FILES stubs/_shardloader_native.pyi DESTINATION _shardloader_native-stubs RENAME __init__.pyi)
install(FILES loader/import_check.py DESTINATION . RENAME _shardloader_command.py)
