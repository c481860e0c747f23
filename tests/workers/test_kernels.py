import google_crc32c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workers.columns.buffers import fresh
from workers.columns.column import Column, gather, located, offsets_of
from workers.native import kernels
from workers.orders.layout import distinct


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


@given(st.lists(st.integers(-5, 40)), st.lists(st.integers(-9, 50), max_size=150))
def test_locate_agrees_with_numpy(bounds, values):
    bounds, values = np.array(sorted(bounds), np.int64), np.array(values, np.int64)
    assert located(bounds, values).tolist() == (np.searchsorted(bounds, values, side="right") - 1).tolist()


def test_rows_are_taken_alike_from_columns_and_from_their_interleaving():
    random, widths, counts = np.random.default_rng(0), [8, 1, 4, 12], [70, 1, 1300]
    tables = [[random.integers(0, 256, (count, width), np.uint8) for width in widths] for count in counts]
    sources = random.integers(0, 3, 40_000)
    rows = random.integers(0, np.array(counts)[sources])
    expected = [
        np.concatenate(column)[offsets_of(np.array(counts))[sources] + rows]
        for column in zip(*tables, strict=True)
    ]

    by_column, by_row = ([fresh(len(rows) * width) for width in widths] for _ in "ab")
    flat = [[column.ravel() for column in table] for table in tables]
    kernels.take_columns(list(zip(*flat, strict=True)), widths, sources, rows, by_column)
    interleaved = [fresh(count * sum(widths)) for count in counts]
    for table, count, out in zip(flat, counts, interleaved, strict=True):
        kernels.interleave(table, count, out)
    kernels.take_rows(interleaved, sum(widths), sources, rows, [0, 8, 9, 13], widths, by_row)
    for outs in (by_column, by_row):
        assert [out.tobytes() for out in outs] == [column.tobytes() for column in expected]


@pytest.mark.parametrize(("source", "row", "size"), [(1, 0, 4), (-1, 0, 4), (0, 2, 4), (0, -1, 4), (0, 0, 8)])
def test_rows_that_are_not_there_are_refused(source, row, size):
    where = np.array([source]), np.array([row])
    with pytest.raises(ValueError):
        kernels.take_rows([fresh(11)], 4, *where, [0], [4], [fresh(size)])
    with pytest.raises(ValueError):
        kernels.take_columns([[fresh(11)]], [4], *where, [fresh(size)])


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_puts_each_in_the_fullest_bin_with_room(sizes):
    rooms, expected = [], []
    for size in sizes:
        _, number = min(((room, n) for n, room in enumerate(rooms) if room >= size), default=(20, len(rooms)))
        rooms += [20] * (number == len(rooms))
        rooms[number] -= size
        expected.append(number)
    bins = np.empty(len(sizes), np.int64)
    assert (kernels.best_fit(np.array(sizes, np.int64), 20, bins), bins.tolist()) == (len(rooms), expected)


def test_what_overflows_a_packed_row_is_refused():
    with pytest.raises(ValueError):
        kernels.best_fit(np.array([21]), 20, np.empty(1, np.int64))
    for sizes in ([3, 2], [-1, 1]):
        with pytest.raises(ValueError):
            kernels.number_segments(np.array([sizes]), *np.empty((2, 1, 4), np.int32))


@pytest.mark.parametrize("late", [[], [7, 1]])
def test_distinct_shards_keep_their_order_however_late_one_comes(late):
    assert distinct(np.array([5, 2, 5, 0] * 2000 + late)).tolist() == [5, 2, 0, *late]
