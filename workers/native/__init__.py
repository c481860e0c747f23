"""The C++ kernels. The compiled module is installed at the top level; CMakeLists.txt says why."""

import _shardloader_native as kernels

__all__ = ["kernels"]
