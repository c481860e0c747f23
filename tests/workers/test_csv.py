import csv
import gzip
import io
import math
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.writers import example, write_tfrecord
from workers.io import content

CLEAN = 'id,name,score,n\n007,"Núñez, J",1.5,3\n12,"say ""NA""\nagain",-2,\n13,NA,1e3,4\n'
RECORDS = [
    {"id": "007", "name": "Núñez, J", "score": 1.5, "n": 3},
    {"id": "12", "name": 'say "NA"\nagain', "score": -2, "n": None},
    {"id": "13", "name": "NA", "score": 1000, "n": 4},
]


@pytest.fixture
def table(tmp_path):
    def make(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return Dataset(tmp_path / name, **options)

    return make


def rewritten(change=lambda cell: cell, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(
        map(change, row) for row in csv.reader(io.StringIO(CLEAN))
    )
    return out.getvalue()


def whole(data, **options):
    return next(iter(Loader(data, len(data), workers=0, **options)))


SAVED = {
    "clean": CLEAN,
    "no last newline": CLEAN.rstrip(),
    "windows": rewritten(),
    "old mac": rewritten(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "tabs": rewritten(delimiter="\t"),
    "bars": rewritten(delimiter="|"),
    "decimal commas": rewritten(lambda cell: cell.replace(".", ","), delimiter=";"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": rewritten(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "empty rows": "\n,,,\n" + CLEAN.replace("3\n", "3\n\n,,,\n  \n") + ",,,\n\n",
    "empty columns": rewritten(lineterminator=",,\n"),
    "joined files": CLEAN.replace("13,", "\ufeffid,name,score,n\n13,"),
    "padded numbers": CLEAN.replace(",1.5,3", ", 1.5 ,3 "),
    "a word for null": CLEAN.replace("-2,", "-2,N/A"),
}


@pytest.mark.parametrize("name", ["table.csv", "no-extension"])
@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_same_records(table, way, name):
    data = table(SAVED[way], name)
    assert list(data) == RECORDS
    assert [field.dtype for field in data.schema.values()] == [str, str, np.float64, np.int64]


@pytest.mark.parametrize(
    "title", ["Scores\n\n", "Scores,,,\n,,,\n", "sep=,\n\n", "# made by a, b\n# on Monday\n"]
)
def test_a_title_is_left_out_with_a_warning_or_as_header_says(table, title):
    with pytest.warns(UserWarning, match="header on line 3.*header=2 says so"):
        assert list(table(title + CLEAN)) == RECORDS
    assert list(table(title + CLEAN, header=2)) == RECORDS


CELLS = st.text(st.sampled_from('a1,;\t|"\n\r é'), max_size=6).map("x{}".format)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(CELLS, st.integers(-(2**63) + 1, 2**63 - 1), CELLS), min_size=1, max_size=9),
    st.sampled_from(",;"),
    st.integers(2, 60),
)
def test_it_reads_what_pyarrow_writes_wherever_its_pieces_end(tmp_path_factory, rows, separator, piece):
    records = [dict(zip("abc", row, strict=True)) for row in rows]
    path = tmp_path_factory.mktemp("csv") / "table"
    pyarrow.csv.write_csv(pa.Table.from_pylist(records), path, pyarrow.csv.WriteOptions(delimiter=separator))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(content, "REQUEST_BYTES", piece)
        assert list(Dataset(path, separator=separator)) == records


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ("0", 0),
        ("-5", -5),
        ("2.", 2.0),
        (".5", 0.5),
        ("-inf", -math.inf),
        ("9223372036854775807", 2**63 - 1),
        *(
            (text, text)
            for text in (
                "007",
                "+44123",
                "9223372036854775808",
                "12e45678",
                "0x1F",
                "2024-01-02",
                "1 000",
                "true",
            )
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*read as text")
def test_one_value_anywhere_settles_its_columns_type(table, odd, expected):
    data = table("a,b\n" + "1,x\n" * 3000 + f"{odd},x\n" + "1,x\n" * 3000)
    assert data[3000]["a"] == expected and data[0]["a"] == type(expected)(1)


@pytest.mark.filterwarnings("ignore:.*read as text")
def test_long_ids_beside_fractions_and_lists_with_commas_stay_text(table):
    assert table("a\tb\n9007199254740993\t8,20\n0.5\t3\n")[0] == {"a": "9007199254740993", "b": "8,20"}


@pytest.mark.parametrize(
    ("separator", "odd"),
    [(",", "#DIV/0!"), (",", '"12,000"'), (";", "12.000"), (";", "12,000"), ("\t", "1,5")],
)
def test_numbers_that_one_cell_makes_text_are_warned_of_until_a_dtype_is_given(
    table, separator, odd, recwarn
):
    text = "n,id\n1,007\n2,8\n".replace(",", separator) + f"{odd}{separator}9\n"
    with pytest.warns(
        UserWarning,
        match=f"table.csv has '{odd.strip(chr(34))}' on line 4, so the column 'n' is read as text",
    ):
        assert table(text)[0] == {"n": "1", "id": "007"}
    assert table(text, fields={"n": Field(dtype=str), "id": "id"})[0]["n"] == "1" and not recwarn


def test_three_decimals_are_decimals_where_the_table_shows_its_mark(table):
    assert table("a,b\n1.234,x\0y\n")[0] == {"a": 1.234, "b": "x\0y"}
    assert table("a;b\n1,234;0,5\n")[0] == {"a": 1.234, "b": 0.5}
    assert table("a;b\n1.234;x\n0.5;y\n")[0]["a"] == 1.234


def test_a_dtype_says_how_to_parse(table):
    fields = {
        "a": Field(dtype="int16"),
        "b": Field(dtype=str),
        "c": Field(),
        "d": Field(dtype="uint64"),
        "e": Field(dtype="int8"),
    }
    record = table(f"a,b,c,d,e\n007,1.50,TRUE,{2**64 - 1},5.0\n", fields=fields)[0]
    assert record == {"a": 7, "b": "1.50", "c": True, "d": 2**64 - 1, "e": 5}


def test_empty_text_is_missing_only_with_a_default(table):
    assert whole(table("a,b\n1,\n2,x\n"))["b"] == ["", "x"]
    batch = whole(
        table(
            "a,b,c,d\n1,,,\n,x,,\n",
            fields={"a": "a", "b": Field(default="?"), "c": Field(default=0.5), "d": "d"},
            default=-1,
        )
    )
    assert (batch["a"].tolist(), batch["b"], batch["c"].tolist(), batch["d"]) == (
        [1, -1],
        ["?", "x"],
        [0.5] * 2,
        [""] * 2,
    )
    assert (batch.valid["a"].tolist(), batch.valid["b"].tolist()) == ([True, False], [False, True])


def test_a_file_with_no_header_loses_no_record(table):
    with pytest.raises(DataError, match=r"line 1: .*looks like a record, since it has '5'.*header=False"):
        len(table("a.jpg,5\nb.jpg,6\n"))
    for none in (False, None):
        assert table("a.jpg,5\nb.jpg,6\n", header=none)[0] == {"0": "a.jpg", "1": 5}
    assert table("a.jpg 5\nb.jpg 6\n", "list.txt", separator=" ", header=["path", "label"])[1] == {
        "path": "b.jpg",
        "label": 6,
    }
    assert list(table(",0\n0,6\n", header=True)) == [{"Unnamed: 0": 0, "0": 6}]
    assert table("# x,y\n1,2\n")[0] == {"x": 1, "y": 2}


def test_one_file_read_in_two_ways_has_two_indexes_which_pickle(table):
    both = [table("a,b\nc,d\n", header=header) for header in (True, False)]
    assert [len(each) for each in both * 2] == [1, 2, 1, 2]
    assert [len(list(Loader(pickle.loads(pickle.dumps(each)), 1, workers=1))) for each in both] == [1, 2]


def test_one_column_and_no_rows(table):
    assert table('path\na b.jpg\n""\n"c, d"\npath\n').column("path") == ["a b.jpg", "", "c, d", "path"]
    assert (len(table("a,b\n")), list(table("a,b\n").schema)) == (0, ["a", "b"])
    assert table("a, b\n1, x y\n")[0] == {"a": 1, "b": "x y"}


@pytest.mark.parametrize(
    "lines", [['"Hi," he said', "b"], ['"open', 'closed"'], ['5" nail', '"never closed']]
)
def test_quotes_in_a_tsv_that_has_no_quoting_are_text(table, lines):
    assert table("n\ttext\tm\n" + "".join(f"1\t{line}\t2\n" for line in lines)).column("text") == lines


def test_another_encoding_is_named_and_then_read(table):
    data = CLEAN.encode("cp1252")
    with pytest.raises(DataError, match=r"record 0, line 2, .*not utf-8 text.*encoding='cp1252'"):
        table(data)[0]
    assert list(table(data, encoding="cp1252")) == RECORDS
    assert table("名,b\n表,1\n".encode("shift_jis"), encoding="shift_jis")[0] == {"名": "表", "b": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("5", "has 1 values, and the table has 2"),
        ("5,a,b", "has 3 values"),
        ("five,a", "field 'n': is 'five', which is not a whole"),
        ("300,a", "300 does not fit in int8"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_can_be_skipped(table, row, message):
    data = table('n,text\n1,"a\nb"\n\n' + "2,a\n" * 20 + f"{row}\n3,a\n", fields={"n": Field(dtype="int8")})
    with pytest.raises(DataError, match=f"record 21, line 25, .*{message}"):
        whole(data)
    assert whole(data, on_error="skip")["n"].tolist() == [1, *[2] * 20, 0, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n1,2\n3,"cut', "line 3: the row opens a quote that is never closed"),
        ('a,b\n1,"say \\"hi\\""\n', "line 2: the row has more text after the quote"),
        ("a,b\nx,1,2\ny,3,4\n", "line 1: .* it has 2 values .* most rows have 3"),
        ("a,b;c\nd,e;f\n", "could be separated by ',' or by ';'"),
        ("a,a,b\n1,2,3\n", "field 'a': is the name of several columns"),
        (b"\xe9,b\n1,2\n", "line 1: is not utf-8 text"),
        ("<!DOCTYPE html>\n<p>a, b", "failed download"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_ambiguous_or_damaged_is_refused_with_the_cause(table, text, message):
    with pytest.raises(DataError, match=message):
        list(table(text))


def test_an_endless_row_is_refused_at_the_limit(table, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", "1000")
    with pytest.raises(DataError, match="SHARDLOADER_MAX_RECORD_SIZE"):
        len(table('a,b\n1,2\n3,"' + "x" * 2000))


def test_files_may_differ_in_separator_order_type_and_columns(table, tmp_path):
    table("a,b,c\n1,2,x\n3,4,y\n", "0.csv"), table("b\ta\n0.5\t007\n", "1.tsv"), table("", "2.csv")
    batch = whole(Dataset(tmp_path, default=0).select([2, 0, 2, 1]))
    assert (batch["a"], batch["b"].tolist(), batch["c"]) == (
        ["007", "1", "007", "3"],
        [0.5, 2, 0.5, 4],
        ["", "x", "", "y"],
    )


def test_ids_in_a_file_that_the_sample_missed_never_become_numbers(table, tmp_path):
    for number in range(100):
        table("id,b\n007,1\n" if number == 1 else "id,b\n7,1\n", f"{number}.csv")
    with pytest.raises(DataError, match=r"1\.csv, .*'id': holds text in this file.*dtype='str'"):
        Dataset(tmp_path)[1]
    assert Dataset(tmp_path, fields={"id": Field(dtype="str")})[1] == {"id": "007"}


def test_a_table_among_other_files_is_still_a_bad_file_to_skip(table, tmp_path):
    table(CLEAN), write_tfrecord(tmp_path / "train", [example(x=[1])])
    with pytest.warns(UserWarning, match="Left out 1 of 2 files"):
        assert list(Dataset(tmp_path, on_bad_file="skip")) == [{"x": 1}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separator": "::"}, "one ASCII character"),
        ({"header": "yes"}, "header is 'yes'"),
        ({"encoding": "ansi2"}, "one that Python knows"),
        ({"encoding": "utf-32"}, "Save the file as UTF-8"),
        ({"format": "jsonl", "header": False}, "are for CSV"),
        ({"default": [0]}, "one number"),
    ],
)
def test_a_wrong_option_is_explained(table, options, message):
    with pytest.raises(ConfigError, match=message):
        table(CLEAN, **options)
