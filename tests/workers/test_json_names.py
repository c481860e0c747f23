"""What a name gives for a JSON object depends on that object alone."""

import json

import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.tables import followed, plain, values
from tests.writers import tar_bytes

RANK = Field(dtype="int64", default=-1)


def with_one_odd(path, usual, odd, count=20_000, **options):
    """Record 3 isn't in the sample."""
    lines = [json.dumps(usual)] * count
    lines[3] = odd if isinstance(odd, str) else json.dumps(odd)
    path.write_text("\n".join(lines))
    return Dataset(path, **options)


def first_batch(data, size=5, **options):
    return next(iter(Loader(data, size, workers=0, **options)))


@pytest.mark.parametrize(
    ("usual", "odd", "name"),
    [
        ({"meta": {"width": 1}}, {"meta": {"width": 1, "rank": 7}}, "meta.rank"),
        ({"metadata": {"lang": 1}}, {"metadata": {"rank": 7}}, "metadata.rank"),
        ({"id": 1}, {"meta": {"deep": {"rank": 7}}}, "meta.deep.rank"),
        ({"id": 1}, {"meta.deep": {"rank": 7}}, "meta.deep.rank"),
        ({"meta": None}, {"meta": {"rank": 7}}, "meta.rank"),
        ({"meta": {}}, {"meta.rank": 7}, "meta.rank"),
        ({"meta": "text"}, {"meta": {"rank": 7}}, "meta.rank"),
        ({"meta": {"rank": None}}, {"meta.rank": 7}, "meta.rank"),
        ({"meta.rank": None}, {"meta": {"rank": 7}}, "meta.rank"),
        ({"meta": {"width": 1}}, {"meta": {"rank": 7}}, "[meta][rank]"),
    ],
)
def test_a_nested_key_that_the_sample_missed_is_read(tmp_path, usual, odd, name):
    batch = first_batch(with_one_odd(tmp_path / "t", usual, odd, fields={name: RANK}))
    assert batch[name].tolist() == [-1, -1, -1, 7, -1]
    assert batch.valid[name].tolist() == [False, False, False, True, False]


def test_so_is_one_in_a_list_of_objects(tmp_path):
    usual, odd = {"boxes": [{"x": 1}]}, {"boxes": [{"x": 1}, {"x": 2, "rank": 7}]}
    data = with_one_odd(tmp_path / "t", usual, odd, fields={"boxes.rank": RANK})
    assert [data[number]["boxes.rank"].tolist() for number in (2, 3)] == [[-1], [-1, 7]]


def test_so_is_one_in_a_webdatasets_json(tmp_path):
    texts = [
        b'{"meta": {"width": 1, "rank": 7}}' if n == 3 else b'{"meta": {"width": 1}}' for n in range(9000)
    ]
    (tmp_path / "t").write_bytes(tar_bytes([(f"{n}.json", text) for n, text in enumerate(texts)]))
    with pytest.raises(ConfigError, match=r"no field 'json\.meta\.rank'"):
        Dataset(tmp_path / "t", fields=["json.meta.rank"])[0]
    batch = first_batch(Dataset(tmp_path / "t", fields={"json.meta.rank": RANK, "meta": "json.meta"}))
    assert batch["json.meta.rank"].tolist() == [-1, -1, -1, 7, -1]
    assert batch["meta"][2:4] == [{"width": 1}, {"width": 1, "rank": 7}]


@pytest.mark.parametrize("fields", [None, ["a.b"]])
def test_two_keys_with_one_name_are_refused_and_can_be_told_apart(tmp_path, fields):
    (tmp_path / "t").write_text('{"a.b": 1, "a": {"b": 2}}')
    with pytest.raises(DataError, match=r"field 'a\.b': is the name of several.*'\[a\.b\]' and '\[a\]\[b\]'"):
        Dataset(tmp_path / "t", fields=fields)[0]
    assert Dataset(tmp_path / "t", fields={"x": "[a.b]", "y": "[a][b]"})[0] == {"x": 1, "y": 2}


def test_a_second_spelling_that_the_sample_missed_is_not_lost(tmp_path):
    data = with_one_odd(tmp_path / "t", {"a": {"b": 2}}, {"a.b": 1, "a": {"b": 2}}, fields=["a.b"])
    assert first_batch(data, on_error="skip").mask.tolist() == [True, True, True, False, True]
    (tmp_path / "u").write_text('{"a.b": 1}\n{"a": {"b": 2}}')
    assert values(Dataset(tmp_path / "u"), "a.b") == [1, 2]


def spellings(keys, value):
    """Every object in which the keys, joined by dots, name the value."""
    for cut in range(1, len(keys) + 1):
        inner = spellings(keys[cut:], value) if keys[cut:] else [value]
        yield from ({".".join(keys[:cut]): each} for each in inner)


@pytest.mark.parametrize("usual", [{"id": 1}, *spellings("abc", 1), *spellings("abx", 1)], ids=str)
def test_whatever_the_sample_has_every_spelling_gives_its_value(tmp_path, usual):
    for number, odd in enumerate(spellings("abc", 7)):
        data = with_one_odd(tmp_path / str(number), usual, odd, fields={"a.b.c": RANK})
        assert data[3] == {"a.b.c": 7}


BIG = 2**53 + 1


@pytest.mark.parametrize("field", [Field(), Field(dtype="int64"), Field(dtype="uint64")])
def test_a_big_integer_beside_a_whole_float_is_kept(tmp_path, field):
    (tmp_path / "t").write_text(f'{{"id": {BIG}}}\n{{"id": 5.0}}')
    assert values(Dataset(tmp_path / "t", fields={"id": field}), "id") == [BIG, 5]


@pytest.mark.parametrize(("usual", "odd"), [(5.0, BIG), (BIG, 5.0), (5, 7.0)])
def test_so_it_is_whichever_the_sample_saw(tmp_path, usual, odd):
    data = with_one_odd(tmp_path / "t", {"id": usual}, {"id": odd}, fields={"id": Field(dtype="int64")})
    assert first_batch(data)["id"].tolist() == [usual, usual, usual, odd, usual]


@pytest.mark.parametrize("numbers", [[BIG, 0.5], [2**64, 1], [2**63, -1], [BIG, 1e300]])
def test_numbers_that_no_one_type_holds_are_objects(tmp_path, numbers):
    (tmp_path / "t").write_text("\n".join(json.dumps({"id": number}) for number in numbers))
    assert first_batch(Dataset(tmp_path / "t"), 2)["id"] == numbers


@pytest.mark.parametrize(
    ("usual", "odd", "advice"),
    [
        (5.0, BIG, 0),
        (0.5, BIG, 1),
        ([0.5], [-BIG], 1),
        (1, 1.5, 0),
        (BIG, 1.5, 1),
        (1, 2**70 + 1, 0),
        (1, "x", 0),
    ],
)
def test_a_value_that_would_change_raises_with_advice_that_keeps_it(tmp_path, usual, odd, advice):
    with pytest.raises(DataError, match=r"record 3.*field 'id'") as error:
        first_batch(with_one_odd(tmp_path / "t", {"id": usual}, {"id": odd}))
    batch = first_batch(Dataset(tmp_path / "t", fields={"id": followed(error, advice)}))
    assert plain(batch["id"]) == [usual, usual, usual, odd, usual]


def test_no_number_is_rounded_to_fit_a_stated_type(tmp_path):
    for dtype, odd in {"float64": f'{{"id": {BIG}}}', "int64": f'{{"id": {BIG}.0}}'}.items():
        data = with_one_odd(tmp_path / "t", {"id": 1.0}, odd, fields={"id": Field(dtype=dtype)})
        assert first_batch(data, on_error="skip").mask.tolist() == [True, True, True, False, True]
    data = with_one_odd(tmp_path / "t", {"id": 1e300}, {"id": 2**60})
    assert first_batch(data)["id"][2:4].tolist() == [1e300, 2**60]


def test_a_key_is_read_from_a_json_member_that_the_sample_missed(tmp_path):
    members = [(f"{n}.txt", b"") for n in range(9000)]
    members.insert(4, ("3.json", b'{"meta": {"rank": 7}}'))
    (tmp_path / "t").write_bytes(tar_bytes(members))
    batch = first_batch(Dataset(tmp_path / "t", fields={"json.meta.rank": RANK}))
    assert batch["json.meta.rank"].tolist() == [-1, -1, -1, 7, -1]
