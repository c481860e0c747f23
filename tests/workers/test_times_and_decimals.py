"""A field has one unit and one type, whatever its files have."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.internals import paths_of
from tests.tables import WRITE, followed, only_batch, values, written_tables  # noqa: F401

DAY = datetime.datetime(2024, 1, 2)
SECONDS = 1_704_153_600


def column(value, kind):
    return {"t": pa.array([value], kind)}


@pytest.mark.parametrize(
    ("value", "kinds", "expected"),
    [
        (DAY, [pa.timestamp(unit) for unit in ("s", "ms", "us", "ns")], SECONDS * 10**9),
        (DAY.date(), [pa.date32(), pa.date32()], SECONDS // 86_400),
        (datetime.time(1), [pa.time32("s"), pa.time32("ms"), pa.time64("us")], 3600 * 10**6),
        (datetime.timedelta(-1), [pa.duration("s"), pa.duration("us")], -86_400 * 10**6),
        ([DAY], [pa.list_(pa.timestamp("ms")), pa.list_(pa.timestamp("us"))], [SECONDS * 10**6]),
    ],
)
def test_one_time_in_several_units_is_one_number(written, value, kinds, expected):
    data = written(*(column(value, kind) for kind in kinds))
    assert only_batch(data)["t"].tolist() == [expected] * len(kinds)


def test_dates_and_timestamps_share_a_field_and_the_schema_says_its_unit(written):
    tables = column(DAY.date(), pa.date32()), column(DAY.date(), pa.date64()), column(DAY, pa.timestamp("ms"))
    assert (values(written(*tables), "t"), written(*tables).schema["t"].unit) == ([SECONDS * 1000] * 3, "ms")
    assert values(written(*tables, fields={"t": Field(unit="D")}), "t") == [SECONDS // 86_400] * 3
    assert values(written(tables[0], fields={"t": Field(unit="ns")}), "t") == [SECONDS * 10**9]


def test_numpy_files_have_units_too(tmp_path):
    for number, unit in enumerate(("h", "10s", "ms")):
        np.save(tmp_path / str(number), np.array([DAY], f"M8[{unit}]"))
    assert values(Dataset(tmp_path), "data") == [SECONDS * 1000] * 3
    np.save(tmp_path / "3", np.array([DAY], "M8[M]"))
    with pytest.raises(DataError, match="can't be read as dates in 'M'"):
        list(Dataset(tmp_path))


def with_one_odd_file(written, usual, odd, **options):
    """File 2 isn't in the sample. The other columns make each table one that is kept row by row."""
    noise = np.random.default_rng(0)
    others = {name: [0] for name in "wxyz"}
    return written(
        *({"a": [noise.bytes(20_000)]} | others | (odd if n == 2 else usual) for n in range(100)), **options
    )


def test_a_unit_that_the_sample_missed_is_converted_exactly_or_raises(written):
    data = with_one_odd_file(written, column(5, pa.timestamp("ms")), column(7000, pa.timestamp("us")))
    assert (data[2]["t"], only_batch(data)["t"][:3].tolist()) == (7, [5, 5, 7])
    data = with_one_odd_file(written, column(5, pa.timestamp("ms")), column(7001, pa.timestamp("us")))
    with pytest.raises(DataError, match=r"/2, record 0, field 't'.*no whole number of 'ms'") as error:
        data[2]
    assert values(Dataset(paths_of(data), fields={"t": followed(error)}), "t")[:3] == [5000, 5000, 7001]


@pytest.mark.parametrize("far", [2**63 // 10**6 + 1, -(2**63 // 10**6) - 1])
def test_a_time_that_the_finest_unit_cannot_count_raises(written, far):
    tables = column(far, pa.timestamp("ms")), column(10**6, pa.timestamp("ns"))
    with pytest.raises(DataError, match="beyond int64 in 'ns'") as error:
        list(written(*tables))
    assert values(written(*tables, fields={"t": followed(error)}), "t") == [far, 1]


def test_other_kinds_of_time_and_plain_numbers_are_not_mixed_in_silently(written):
    with pytest.raises(DataError, match="durations in 'ms', which can't be read as dates in 'ms'"):
        list(written(column(1, pa.timestamp("ms")), column(1, pa.duration("ms"))))
    tables = column(1, pa.timestamp("ms")), column(2, pa.int64())
    with pytest.raises(DataError, match="holds plain numbers, but other files have dates") as error:
        list(written(*tables))
    assert values(written(*tables, fields={"t": followed(error)}), "t") == [1, 2]


def test_datasets_in_different_units_are_not_joined(written):
    paths = paths_of(written(column(DAY, pa.timestamp("ms")), column(DAY, pa.timestamp("us"))))
    with pytest.raises(ConfigError, match="Give both one unit") as error:
        Dataset.concat(list(map(Dataset, paths)))[0]
    joined = Dataset.concat([Dataset(path, fields={"t": followed(error)}) for path in paths])
    assert values(joined, "t") == [SECONDS * 10**6] * 2


def test_a_filters_cached_verdicts_depend_on_the_unit(written):
    paths = paths_of(written(column(DAY, pa.timestamp("ms"))))
    kept = [
        len(Dataset(paths, fields={"t": Field(unit=unit)}).filter(lambda r: r["t"] == SECONDS, version="1"))
        for unit in ("s", "ms")
    ]
    assert kept == [1, 0]


@pytest.mark.parametrize("name", ["t", "nested.t"])
def test_legacy_timestamps_do_not_wrap_round(tmp_path, name):
    def write(times, kind):
        nested = pa.array([[{"t": time}] for time in times], pa.list_(pa.struct([("t", kind)])))
        table = pa.table({"t": pa.array(times, kind), "nested": nested})
        pq.write_table(table, tmp_path / "t", use_deprecated_int96_timestamps=True, store_schema=False)

    def read(field):
        return only_batch(Dataset(tmp_path / "t", fields={name: field}))[name].reshape(-1).tolist()

    write([-1, 2**63 - 1], pa.timestamp("ns"))
    assert read(Field()) == [-1, 2**63 - 1]
    write([datetime.datetime.min, DAY, datetime.datetime.max], pa.timestamp("us"))
    with pytest.raises(DataError, match=r"record 0.*beyond int64 in 'ns'") as error:
        read(Field())
    assert read(followed(error)) == [-62_135_596_800 * 10**6, SECONDS * 10**6, 253_402_300_800 * 10**6 - 1]
    whole = Dataset(tmp_path / "t", fields=["nested"])
    assert whole[2]["nested"] == [{"t": datetime.datetime.max}]


def test_an_interval_is_its_months_days_and_nanoseconds(tmp_path):
    spans = pa.array([(1, -2, 2**63 - 1), None], pa.month_day_nano_interval())
    WRITE["stream"](pa.table({"t": spans}), tmp_path / "t")
    assert values(Dataset(tmp_path / "t"), "t") == [[1, -2, 2**63 - 1], None]

    # pyarrow can't write the older kind, of days and milliseconds, so the schema's last number is changed.
    stream = bytearray((tmp_path / "t").read_bytes())
    stream[stream.rindex(2, 0, 8 + int.from_bytes(stream[4:8], "little"))] = 1
    assert str(pa.ipc.open_stream(stream).schema.field("t").type) == "day_time_interval"
    (tmp_path / "old").write_bytes(stream)
    if hasattr(pa.lib, "DayTimeIntervalArray"):
        assert values(Dataset(tmp_path / "old"), "t") == [[0, 1, -2 * 10**6], None]
    else:
        with pytest.raises(DataError, match=r"can't read\. Upgrade"):
            Dataset(tmp_path / "old")[0]


@pytest.mark.parametrize("kind", [pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256])
def test_every_width_of_decimal_is_read(tmp_path, kind):
    columns = {
        "whole": pa.array([Decimal(-999_999_999), None, Decimal(7), Decimal(0)], kind(9, 0)),
        "price": pa.array([Decimal("-0.1"), None, Decimal("9999999.99"), Decimal(0)], kind(9, 2)),
    }
    WRITE["file"](pa.table(columns), tmp_path / "t")
    assert values(Dataset(tmp_path / "t"), "whole") == [-999_999_999, None, 7, 0]
    assert values(Dataset(tmp_path / "t"), "price") == [-0.1, None, 9999999.99, 0]


@pytest.mark.parametrize(
    ("text", "scale", "fitting"),
    [("9007199254740993.00", 2, "int64"), (str(2**64 - 1), 0, "uint64"), (str(-(10**30)), 0, object)],
)
def test_a_decimal_keeps_its_whole_part_or_is_a_bad_record(written, text, scale, fitting):
    table = {"t": pa.array([None, Decimal(1), Decimal(text)], pa.decimal128(38, scale))}
    data = written(table, fields={"t": Field(default=0)})
    assert next(iter(Loader(data, 3, workers=0, on_error="skip"))).mask.tolist() == [True, True, False]
    with pytest.raises(
        DataError, match=f"record 2, field 't': has {text}.*{getattr(fitting, '__name__', fitting)}"
    ):
        data[2]
    for dtype in (fitting, object):
        assert values(written(table, fields={"t": Field(dtype=dtype)}), "t") == [None, 1, int(Decimal(text))]


def test_a_decimals_fraction_is_not_lost_to_an_integer_type(written):
    table = column([Decimal("1.000000000000000000001")], pa.list_(pa.decimal128(38, 21)))
    with pytest.raises(DataError, match="which is no int64"):
        written(table, fields={"t": Field(dtype="int32")})[0]


def test_scales_and_types_of_number_may_differ_between_files(written):
    tables = column(Decimal(2**53 + 1), pa.decimal128(18, 0)), column(Decimal("5.00"), pa.decimal128(9, 2))
    with pytest.raises(DataError, match=r"does not fit in float64.*dtype='int64'"):
        list(written(*tables))
    data = written(*tables, column(6.0, pa.float64()), fields={"t": Field(dtype="int64")})
    assert values(data, "t") == [2**53 + 1, 5, 6]


@pytest.mark.parametrize(
    ("usual", "odd", "dtype"), [(pa.float32(), 0.1, "float64"), (pa.int8(), 2**40, "int64")]
)
def test_a_wider_type_that_the_sample_missed_is_not_narrowed(written, usual, odd, dtype):
    data = with_one_odd_file(written, column(1, usual), {"t": [odd]})
    with pytest.raises(DataError, match=f"/2, record 0.*does not fit.*dtype='{dtype}'"):
        data[2]
    assert only_batch(Dataset(paths_of(data), fields={"t": Field(dtype=dtype)}))["t"][:3].tolist() == [
        1,
        1,
        odd,
    ]


def test_a_unit_outlasts_a_map_that_leaves_its_field_unchanged(tmp_path):
    for unit in ("ms", "us"):
        pq.write_table(pa.table(column(DAY, pa.timestamp(unit))), tmp_path / unit)

    def joined(change, **fields):
        parts = (Dataset(tmp_path / unit, fields=fields or None) for unit in ("ms", "us"))
        return [int(record["t"]) for record in Dataset.concat([part.map(change) for part in parts])]

    with pytest.raises(ConfigError, match="Give both one unit"):
        joined(lambda record: record | {"year": 2024})
    assert joined(lambda record: record, t=Field(unit="s")) == [SECONDS] * 2
    assert joined(lambda record: {"t": record["t"] > 0}) == [1, 1]
