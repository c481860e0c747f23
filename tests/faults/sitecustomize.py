"""Gives every Python process with this folder on its path the faults that a data folder asks for.

No built-in decoder is known to crash or hang, so the tests of those cases need one that does. Beside the
first data file, `.crash` lists record numbers that abort the process, `.slow-PID` has seconds that each
read takes in that process, and `.hang-PID` is a named pipe that its reads block on.

On a test cluster's node 2, the package is not installed.
"""

import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path


def misbehave(folder, records):
    if (listed := folder / ".crash").exists() and set(map(int, listed.read_text().split())) & set(records):
        os.abort()
    if (slow := folder / f".slow-{os.getpid()}").exists():
        time.sleep(float(slow.read_text()))
    if (pipe := folder / f".hang-{os.getpid()}").exists():
        pipe.read_bytes()


class Injector:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "workers" and os.environ.get("TEST_NODE", "").endswith("/2"):
            raise ModuleNotFoundError("No module named 'workers'")
        if name != "workers.readers.framed":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            read = module.FramedReader.read

            def faulty_read(self, schema, records, *rest):
                misbehave(Path(self._files.catalog.files[0].path).parent, records.tolist())
                return read(self, schema, records, *rest)

            module.FramedReader.read = faulty_read

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Injector)
