import gc

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader import ConfigError, Dataset, Loader, LoaderError, Storage


def test_it_is_made_empty_of_zeros_from_a_list_or_over_an_array():
    array = np.zeros((2, 2), np.int16)
    shared = Storage(array)
    shared[3] = 7
    assert (array[1, 1], shared.dtype, len(shared), shared[3]) == (7, "int16", 4, 7)
    assert (len(Storage()), list(Storage(2)), Storage(2).dtype) == (0, [0, 0], "float32")
    assert Storage([1, 2], "bfloat16").array().dtype == ml_dtypes.bfloat16


@given(st.integers(-2, 9), st.integers(-2, 9), st.none() | st.integers(-1, 9))
def test_fill_and_overlapping_copy_match_a_list_or_change_nothing(offset, source_offset, length):
    count = 8 - offset if length is None else length
    for method, starts, new in [
        (lambda s: s.fill(-1, offset, length), [offset], [-1] * count),
        (
            lambda s: s.copy(s, offset, source_offset, length),
            [offset, source_offset],
            range(source_offset, source_offset + count),
        ),
    ]:
        storage, expected = Storage(range(8)), list(range(8))
        if all(0 <= start <= start + count <= 8 for start in starts):
            expected[offset : offset + count] = new
            assert method(storage) is storage
        else:
            with pytest.raises(IndexError, match=r"has 8 places, numbered from 0, so offset -?\d"):
                method(storage)
        assert list(storage) == expected


@pytest.mark.parametrize(
    ("values", "dtype", "fits"),
    [
        ([1.0, 255.0], "uint8", True),
        ([1.0, 2.5], "int32", False),
        ([1, 256], "uint8", False),
        ([1, 2**24 + 1], "float32", False),
        ([1, 256], "bfloat16", True),
        ([1, 257], "bfloat16", False),
        ([-8, 7], "int4", True),
        ([1, 8], "int4", False),
        ([1.0, np.inf], "float8_e5m2", True),
        ([1.0, 500.0], "float8_e4m3fn", False),
        ([1.0, 6.0], "float4_e2m1fn", True),
        ([1.0, 9.0], "float4_e2m1fn", False),
        ([1.0, np.nan], "float4_e2m1fn", False),
        ([1, 2 + 0j], "int8", True),
        ([1, 2j], "float64", False),
        ([1, 2j], "complex64", True),
        ([1, 1e300j], "complex64", False),
    ],
)
def test_copying_converts_and_refuses_to_change_a_value(values, dtype, fits):
    target = Storage(2, dtype)
    if fits:
        assert list(Storage(2, "complex128").copy(target.copy(Storage(values)))) == values
    else:
        with pytest.raises(ConfigError, match=f"does not fit in {dtype}"):
            target.copy(Storage(values))
        assert not target.array().view(np.uint8).any()


def test_set_shares_until_a_resize():
    first, second = Storage([1, 2, 3]), Storage(0, "int64")
    second.set(first)[0] = 9
    assert list(first) == [9, 2, 3]
    assert list(second.resize(4, keep=True)) == [9, 2, 3, 0] and list(second.resize(1, keep=True)) == [9]
    assert list(second.resize(2)) == [0, 0] and list(first) == [9, 2, 3]


@pytest.mark.parametrize("change", [lambda s: s.resize(1), lambda s: s.set(Storage(1, "int64"))])
def test_views_share_the_memory_and_outlive_it_all(change):
    storage = Storage(1 << 20, "int64")
    views = [
        storage.array(),
        np.asarray(storage),
        np.from_dlpack(storage),
        storage.to_arrow(),
        pa.array(storage),
    ]
    storage.fill(5)
    change(storage).fill(6)
    del storage
    gc.collect()
    assert all((np.asarray(view) == 5).all() for view in views)


@pytest.mark.parametrize(
    "dtype", ["bool", "float16", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_pytorch_shares_it_both_ways(dtype):
    torch = pytest.importorskip("torch")
    storage = Storage(3, dtype)
    tensor = torch.from_dlpack(storage)
    storage[0] = 1
    Storage(tensor)[2] = 1
    assert storage.to_arrow().buffers()[-1].address == tensor.data_ptr()
    del storage
    assert (str(tensor.dtype), tensor.to(torch.complex64).tolist()) == (f"torch.{dtype}", [1, 0, 1])


@pytest.mark.parametrize("output", ["numpy", "torch", "arrow"])
def test_a_batchs_field_gives_its_storage(mixed, output):
    if output == "torch":
        pytest.importorskip("torch")
    with Loader(mixed, 200, output=output, workers=1) as loader:
        batch = next(iter(loader))
    storage = batch.storage("image")
    assert storage.array()[:2048].tobytes() == mixed[0]["image"].tobytes() and len(storage) == 200 * 2048
    assert storage.array().ctypes.data == batch.to_arrow()["image"].storage.values.buffers()[1].address
    with pytest.raises(ConfigError, match="'name' holds bytes or text"):
        batch.storage("name")


def test_narrow_floats_reach_pytorch_and_others_say_what_to_cast_to():
    torch = pytest.importorskip("torch")
    data = Dataset.from_arrays({"x": np.ones(2, ml_dtypes.bfloat16), "y": np.ones(2, ml_dtypes.int4)})
    with pytest.raises(ConfigError, match=r"PyTorch has no int4. Give the Field dtype='int8'"):
        list(Loader(data, 2, output="torch", workers=0))
    (batch,) = Loader(Dataset.from_arrays(torch.ones(2, dtype=torch.bfloat16)), 2, output="torch", workers=0)
    assert torch.equal(batch["data"], torch.ones(2, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda s: s[3], "no place 3: the storage has 3, numbered from 0"),
        (lambda s: s[-1], "no place -1"),
        (lambda s: s.__setitem__(3, 0), "no place 3"),
        (lambda s: s[0:2], "indexed by one whole number"),
        (lambda s: s.copy(Storage(2)), "The source has 2 places"),
        (lambda s: s.fill("1"), "holds numbers"),
        (lambda s: s.resize(-1), "size is -1"),
        (lambda s: s.set(Storage(3, "int8")), "Give a Storage of float32"),
        (lambda s: Storage(np.ones((2, 2)).T), "can't be shared"),
        (lambda s: Storage(s, "int8"), "can't be shared as int8"),
        (lambda s: Storage(b"ab").fill(0), "read-only"),
        (lambda s: Storage(1, str), "Give a type of number"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises(LoaderError, match=message):
        action(Storage(3))
