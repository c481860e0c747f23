import contextlib
import itertools
import sys
from unittest import mock

import numpy as np
import pytest

from loader import ConfigError, Loader
from tests.helpers import assert_is_mixed, digest, python_command, run


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def arrays(batch):
    numbers = [value for value in batch.values() if not isinstance(value, list)]
    return [*numbers, batch.index, batch.mask, *batch.lengths.values(), *batch.valid.values()]


def test_tensors_hold_the_same_bytes(torch, mixed):
    with Loader(mixed, 300, output="torch", workers=2) as loader:
        for batch, expected in zip(loader, Loader(mixed, 300, workers=0), strict=True):
            assert all(isinstance(value, torch.Tensor) for value in arrays(batch))
            assert digest(batch._mapped(lambda v: v if isinstance(v, list) else v.numpy())) == digest(
                expected
            )
            assert batch.to_arrow().equals(expected.to_arrow())


@pytest.mark.skipif(sys.platform != "linux", reason="segments need Linux")
def test_a_tensor_lies_in_the_segment_that_the_worker_wrote_and_keeps_it(torch, mixed):
    with Loader(mixed, 554, output="torch", workers=2) as loader:
        batches = loader.forever()
        image = next(batches)["image"]
        assert sum(1 for _ in itertools.islice(batches, 60)) == 60
    with open("/proc/self/maps") as maps:
        spans = [
            [int(end, 16) for end in line.split()[0].split("-")] for line in maps if "memfd:shardl" in line
        ]
    assert any(start <= image.data_ptr() < stop for start, stop in spans)
    assert np.array_equal(image, next(iter(Loader(mixed, 554, workers=0)))["image"])


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_to_moves_every_array_and_keeps_the_rest(torch, mixed, output):
    batch = list(Loader(mixed, 500, output=output, workers=0))[-1]
    moved = batch.to("meta")
    assert {value.device.type for value in arrays(moved)} == {"meta"}
    assert (moved.pad, moved.global_count, moved.step, moved["name"]) == (392, 108, 2, batch["name"])
    assert_is_mixed(batch._mapped(lambda value: value if isinstance(value, list) else np.asarray(value)))


def test_to_cuda_gives_the_same_values(torch, mixed):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    with Loader(mixed, 100, output="torch", workers=2) as loader:
        moved = [batch.to("cuda") for batch in loader]
    for batch in moved:
        assert_is_mixed(
            batch.to("cpu")._mapped(lambda value: value if isinstance(value, list) else value.numpy())
        )


def test_arrow_batches_do_not_move(torch, mixed):
    with pytest.raises(ConfigError, match="output='torch'"):
        next(iter(Loader(mixed, 4, output="arrow", workers=0))).to("cpu")


def test_a_data_loader_with_several_workers_is_refused_rather_than_repeat_records(torch, mixed_folder):
    script = """
        import sys, torch
        from loader import ConfigError, Dataset, Loader

        class Wrapper(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (batch["id"] for batch in Loader(Dataset(sys.argv[1], fields=["id"]), 554, workers=0))

        for count in (1, 2):
            options = {"num_workers": count, "multiprocessing_context": "fork"}
            try:
                print(len(list(torch.utils.data.DataLoader(Wrapper(), None, **options))))
            except ConfigError as error:
                print("num_workers=0" in str(error))
    """
    assert run(python_command(script, mixed_folder)) == "2\nTrue\n"


def test_without_torch_the_error_says_how_to_get_it(mixed_folder):
    script = """
        import sys
        sys.modules["torch"] = None
        from loader import ConfigError, Dataset, Loader
        try:
            next(iter(Loader(Dataset(sys.argv[1], fields=["id"]), 4, output="torch", workers=0)))
        except ConfigError as error:
            print(error)
    """
    assert "pip install torch" in run(python_command(script, mixed_folder))


def test_a_copy_to_another_gpu_does_nothing_while_gpu_0_is_current(torch, mixed, monkeypatch):
    """With a stand-in for CUDA, whose calls make a context on the current device."""
    current, used = [0], set()

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    def use(*_, **__):
        used.add(current[-1])
        return mock.MagicMock()

    monkeypatch.setattr(torch.cuda, "device", device)
    for name in ("current_stream", "stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, use)
    monkeypatch.setattr(torch.Tensor, "pin_memory", use)
    next(iter(Loader(mixed, 4, workers=0))).to("cuda:1")
    assert (used, current) == ({1}, [0])
