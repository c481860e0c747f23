"""A read-only FUSE mount of a folder, which can refuse shared mappings and fail reads as storage does.

While a file NAME.fail lies beside NAME, reads of the bytes between the two offsets in it fail. It speaks the
kernel's protocol (linux/fuse.h) itself, in a process of its own, since a page fault may hold the GIL.
"""

import ctypes
import errno
import os
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

LOOKUP, FORGET, GETATTR, OPEN, READ, RELEASE, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 18, 26, 36, 42
MS_RDONLY, MNT_DETACH = 1, 2


@contextmanager
def mounted(folder, place, direct_io=False):
    import pytest

    libc = ctypes.CDLL(None)
    place.mkdir()
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError:
        pytest.skip("needs /dev/fuse")
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    if libc.mount(b"test", bytes(place), b"fuse", ctypes.c_ulong(MS_RDONLY), options.encode()):
        os.close(device)
        pytest.skip("needs the privilege to mount")
    command = [sys.executable, "-P", __file__, str(device), folder, str(int(direct_io))]
    server = subprocess.Popen(command, pass_fds=[device])
    os.close(device)
    try:
        yield place
    finally:
        libc.umount2(bytes(place), MNT_DETACH)
        server.kill()
        server.wait()


def fail(path, start, stop):
    """Gives the file whose removal ends the failure."""
    marker = Path(f"{path}.fail")
    marker.write_text(f"{start} {stop}")
    return marker


def serve(device, paths, open_flags):
    def attributes(node):
        status = paths[node].stat()
        times = (0, int(status.st_mtime), 0, 0, status.st_mtime_ns % 10**9, 0)
        return struct.pack("<6Q10I", node, status.st_size, 0, *times, status.st_mode, 1, 0, 0, 0, 4096, 0)

    def answer(operation, node, body):
        if operation == INIT:
            return struct.pack("<4I2HI40x", 7, 31, 4096, 0, 16, 12, 4096)
        if operation == LOOKUP:
            if (path := paths[node] / os.fsdecode(body.rstrip(b"\0"))) not in paths:
                paths.append(path)
            return struct.pack("<Q32x", paths.index(path)) + attributes(paths.index(path))
        if operation == GETATTR:
            return bytes(16) + attributes(node)
        if operation == OPEN:
            return struct.pack("<QI4x", 0, open_flags)
        if operation == READ:
            start, size = struct.unpack_from("<8xQI", body)
            with suppress(FileNotFoundError):
                first, stop = map(int, Path(f"{paths[node]}.fail").read_text().split())
                if start < stop and first < start + size:
                    raise OSError(errno.EIO, "")
            with paths[node].open("rb") as file:
                return os.pread(file.fileno(), size, start)
        if operation == RELEASE:
            return b""
        raise OSError(errno.ENOSYS, "")

    while True:
        request = os.read(device, 1 << 16)
        operation, unique, node = struct.unpack_from("<4xIQQ", request)
        if operation not in (FORGET, BATCH_FORGET, INTERRUPT):
            try:
                status, reply = 0, answer(operation, node, request[40:])
            except OSError as error:
                status, reply = -error.errno, b""
            with suppress(FileNotFoundError):  # the request was interrupted
                os.write(device, struct.pack("<IiQ", 16 + len(reply), status, unique) + reply)


if __name__ == "__main__":
    with suppress(OSError):  # it was unmounted
        serve(int(sys.argv[1]), [None, Path(sys.argv[2])], int(sys.argv[3]))
