"""A script's own functions and classes, in the processes that multiprocessing spawns from it."""

import sys

import pytest

from tests.helpers import run

SCRIPT = """
import dataclasses, multiprocessing, sys
import numpy as np
from loader import Dataset, Loader

SCALE = 2

@dataclasses.dataclass
class Box:
    value: int

class Boxes:
    def __len__(self): return 4
    def __getitem__(self, n): return {"box": Box(n)}

def scaled(record):
    assert isinstance(record["box"], Box)
    return {"box": Box(SCALE * record["box"].value)}

def boxed(records):
    return Box([record["box"] for record in records])

def train(executor):
    global SCALE
    data = Dataset.from_indexable(Boxes()).map(scaled)
    SCALE = 100
    with Loader(data, 2, collate=boxed, executor=executor, workers=int(executor != "inline")) as loader:
        assert list(loader) == [Box([Box(0), Box(2)]), Box([Box(4), Box(6)])]

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=train, args=sys.argv[1:])
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""


@pytest.mark.parametrize("executor", ["inline", "threads", pytest.param("ray", marks=pytest.mark.ray)])
def test_they_are_copied_as_the_scripts_own_process_copies_them(executor, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run([sys.executable, "train.py", executor], cwd=tmp_path)
