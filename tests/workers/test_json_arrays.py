import json

import pytest

from loader import DataError, Dataset

RECORDS = [{"id": n, "text": '}]",{\\' * n, "meta": {"tags": {"n": n}}} for n in range(4)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_its_objects_are_the_records(tmp_path, encoding, indent):
    (tmp_path / "a").write_text(json.dumps(RECORDS, indent=indent) + "\n", encoding, newline="\r\n")
    (tmp_path / "b").write_text("[ ]")
    assert list(Dataset(tmp_path, fields=["id", "text", "meta"])) == RECORDS
    assert Dataset(tmp_path).column("meta.tags.n").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2', "line 2: ends within its JSON array"),
        ('[{"a": 1},\n{"a": 2}', "line 2: ends within its JSON array"),
        ('[{"a": 1},\nnull]', "line 2: has something other than an object"),
        ('[{"a": 1}\n{"a": 2}]', "line 2: has no comma"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: has more after the end"),
        ('[{"a": 1},\n\n{"a": x}]', "record 1, line 3, "),
    ],
)
def test_damage_is_named_by_its_line(tmp_path, text, message):
    (tmp_path / "a").write_text(text)
    with pytest.raises(DataError, match=message):
        list(Dataset(tmp_path))
