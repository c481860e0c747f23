import hashlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from loader import Field
from tests.writers import mixed_record

ROOT = Path(__file__).resolve().parents[1]

MIXED_FIELDS = {
    "id": "id",
    "image": Field(dtype="uint8", shape=(16, 16, 8)),
    "tokens": Field(dtype="int32", pad=-1),
    "name": Field(dtype=str),
    "tags": Field(shape=(None,)),
    "weight": Field(default=1.5),
}


def digest(batch):
    """Of everything in a batch."""
    parts = [
        *batch.items(),
        *batch.lengths.items(),
        *batch.valid.items(),
        ("", batch.index),
        *(
            ("", getattr(batch, name))
            for name in ("mask", "source", "segment_ids", "positions", "cu_seqlens")
        ),
    ]
    summary = hashlib.sha256(
        repr((batch.epoch, batch.step, batch.pad, batch.carried, batch.global_count)).encode()
    )
    for name, value in parts:
        if isinstance(value, np.ndarray):
            summary.update(repr((name, value.dtype.str, value.shape)).encode() + value.tobytes())
        else:
            summary.update(repr((name, value)).encode())
    return summary.hexdigest()[:16]


def digests(loader, epochs=1):
    return [digest(batch) for _ in range(epochs) for batch in loader]


def indices(batches):
    return [batch.index.tolist() for batch in batches]


def assert_is_mixed(batch):
    """The batch holds the records of the `mixed` dataset that its index names."""
    records = [mixed_record(i) for i in batch.index.tolist()]
    longest = max(len(record["tokens"]) for record in records)
    assert batch["id"].tolist() == batch.index.tolist()
    assert batch["image"].shape == (len(records), 16, 16, 8)
    assert batch["image"].tobytes() == b"".join(record["image"][0] for record in records)
    assert batch["tokens"].tolist() == [r["tokens"] + [-1] * (longest - len(r["tokens"])) for r in records]
    assert batch.lengths["tokens"].tolist() == [len(record["tokens"]) for record in records]
    assert batch["name"] == [record["name"][0].decode() for record in records]
    assert batch["tags"] == [record.get("tags", []) for record in records]
    assert batch["weight"].tolist() == [record.get("weight", [1.5])[0] for record in records]
    assert batch.valid["weight"].tolist() == ["weight" in record for record in records]


def eventually(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


def python_command(script, *arguments):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in variables.items()}


def run(command, cwd=None, **variables):
    """The output of a command that must succeed."""
    result = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def start(command, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment(**variables), text=True, start_new_session=True, **pipes)


def supervised(cache):
    """The live processes of the local mode that uses this cache folder: the topmost, then the rest."""
    for process in psutil.process_iter():
        try:
            is_supervisor = any("loader.cluster.supervisor" in word for word in process.cmdline())
            if is_supervisor and process.environ().get("SHARDLOADER_CACHE_DIR") == str(cache):
                top = process.parent() if process.parent().cmdline() == process.cmdline() else process
                return [top, *top.children(recursive=True)]
        except psutil.Error:
            continue
    return []


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def segments_mapped_by(pid):
    return {
        line.split("memfd:")[1]
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
        if "memfd:shardl" in line
    }
