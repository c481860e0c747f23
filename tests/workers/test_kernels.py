import google_crc32c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workers.buffers import fresh
from workers.columns import Column, gather, offsets_of
from workers.native import kernels


def as_array(data):
    return np.frombuffer(data, np.uint8)


@pytest.mark.parametrize("crc32c", [kernels.crc32c, kernels.crc32c_portable])
def test_crc_agrees_with_an_independent_library_at_every_length_and_alignment(crc32c):
    assert crc32c(as_array(b"123456789")) == 0xE3069283
    data = np.random.default_rng(0).bytes(70_000)
    for size in [*range(1200), 65_537]:
        start = size % 9
        assert crc32c(as_array(data)[start : start + size]) == google_crc32c.value(data[start : start + size])


@given(st.data(), st.integers(1, 3), st.sampled_from(["u1", "i2", "f4", "i8"]), st.sampled_from([0, 7]))
def test_pad_agrees_with_numpy(data, rank, dtype, fill):
    shapes = np.array(
        data.draw(st.lists(st.lists(st.integers(0, 4), min_size=rank, max_size=rank), min_size=1))
    )
    rows = [np.arange(shape.prod()).reshape(shape).astype(dtype) + 10 for shape in shapes]
    expected = np.full((len(rows), *shapes.max(axis=0)), fill, dtype)
    for slot, row in zip(expected, rows, strict=True):
        slot[tuple(map(slice, row.shape))] = row

    out = np.full(expected.nbytes, 0xEE, np.uint8)
    values = as_array(b"".join(row.tobytes() for row in rows))
    kernels.pad(values, shapes, expected.shape[1:], np.array([fill], dtype).view(np.uint8), out)
    assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("values", "shapes", "shape", "out"),
    [
        (3, [[2], [2]], [2], 4),
        (5, [[2], [2]], [2], 4),
        (4, [[3], [1]], [2], 4),
        (4, [[-1], [2]], [2], 4),
        (4, [[2], [2]], [2], 3),
        (4, [[2], [2]], [2, 1], 4),
        (0, [[0, 0]], [2**40, 2**40], 0),
    ],
)
def test_pad_refuses_sizes_that_do_not_add_up(values, shapes, shape, out):
    with pytest.raises(ValueError):
        kernels.pad(fresh(values), np.array(shapes), shape, fresh(1), fresh(out))


@pytest.mark.parametrize(
    ("source", "start", "size"), [(1, 0, 4), (-1, 0, 4), (0, 5, 4), (0, -1, 4), (0, 0, 3), (0, 0, -4)]
)
def test_gather_refuses_ranges_outside_its_arrays(source, start, size):
    with pytest.raises(ValueError):
        kernels.gather([fresh(8)], np.array([source]), np.array([start]), np.array([size]), fresh(4))


@given(
    st.lists(st.lists(st.lists(st.binary(max_size=4), max_size=3), max_size=4), min_size=1, max_size=3),
    st.randoms(),
)
def test_gathered_string_lists_are_the_rows_asked_for(groups, random):
    def column(rows):
        strings = [string for row in rows for string in row]
        sizes = [np.array([len(each) for each in items], int) for items in (rows, strings)]
        return Column(as_array(b"".join(strings)), *map(offsets_of, sizes))

    rows = [row for group in groups for row in group]
    wanted = random.choices(range(len(rows)), k=5) if rows else []
    gathered = gather([column(group) for group in groups], np.array(wanted, int), fresh)
    assert [gathered.strings(i, i + 1) for i in range(len(gathered))] == [rows[i] for i in wanted]


@pytest.mark.parametrize("offsets", [[0, 9], [-1, 2], [3, 2]])
def test_strings_outside_their_buffer_are_refused(offsets):
    with pytest.raises(ValueError):
        kernels.split_strings(fresh(8), np.array(offsets), False)


@pytest.mark.parametrize("position", [-1, 5])
def test_a_position_outside_the_permutation_is_refused(position):
    with pytest.raises(IndexError):
        kernels.permute(np.array([position]), 5, [0] * 8)


@pytest.mark.parametrize(
    ("offsets", "file", "record", "error"),
    [
        ([0, 8], 1, 0, IndexError),
        ([0, 8], 0, 1, IndexError),
        ([0, 8], 0, -1, IndexError),
        ([0, 99], 0, 0, kernels.Fault),
        ([-8, 8], 0, 0, kernels.Fault),
        ([8, 0], 0, 0, kernels.Fault),
        ([0, 4], 0, 0, kernels.Fault),
    ],
)
def test_a_wrong_index_cannot_lead_outside_a_file(offsets, file, record, error):
    table = kernels.FileTable(kernels.Framing.RECORDIO, 1)
    table.attach(0, as_array(bytes.fromhex("0a23d7ce00000000")), np.array(offsets))
    with pytest.raises(error):
        table.decode(kernels.RawDecoder(), np.array([file]), np.array([record]), [fresh(0)] * 2, False)


@pytest.mark.parametrize("target", [{"column": 1}, {"column": 0}, {"child": 0}, {"map": 0}, {"oneof": 0}])
def test_an_inconsistent_message_table_is_refused(target):
    node = kernels.Node([kernels.Rule(1, kernels.Encoding.FIXED64, False, **target)], [])
    with pytest.raises(ValueError):
        kernels.MessageDecoder([4], [node], [], [])
