import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from loader import Loader
from loader.cli import app
from tests.helpers import environment
from tests.kinds import write_kind
from tests.writers import example, tfrecord_frame, write_frames, write_tfrecord


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def suggested_loader(output, folder):
    (folder / "config.yaml").write_text(output[output.index("# A config") :])
    return Loader.from_config(folder / "config.yaml", workers=0)


def test_inspect_reports_the_files_and_a_config_that_reads_them_from_anywhere(
    mixed_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(mixed_folder)
    report = json.loads(command("inspect", "*.tfrecord", "--json")[1])
    assert (report["format"], report["files"], report["records"]) == ("tfrecord/example", 5, 1108)
    assert (report["records_per_file"], report["bad"]) == ({"min": 0, "max": 1000}, [])
    tokens, weight = report["fields"]["tokens"], report["fields"]["weight"]
    assert (tokens["dtype"], tokens["shape"], tokens["lengths"]["min"], tokens["lengths"]["max"]) == (
        "int64",
        [None],
        0,
        89,
    )
    assert 0.15 < weight["missing"] / report["sampled"] < 0.25 and weight["lengths"] is None
    assert report["fields"]["image"]["lengths"]["median"] == 2048

    status, output = command("inspect", "*.tfrecord")
    assert status == 0 and output.startswith("tfrecord/example: 1,108 records in 5 files (0 to 1,000 each)")
    monkeypatch.chdir(tmp_path)
    batches = list(suggested_loader(output, tmp_path))
    assert sum(int(batch.valid["weight"][batch.mask].sum()) for batch in batches) == 1108 - 222
    assert "1,108 records" in command("inspect", tmp_path / "config.yaml")[1]


NAMES = ["\x1b[2J", "[bold]x[/]", "a\nb", "\N{RIGHT-TO-LEFT OVERRIDE}", "null", "no", "1e3", "猫: 🐈", "<<"]


def test_names_in_the_data_stay_text(tmp_path):
    path = write_tfrecord(tmp_path / "odd \x1b[31m name", [example(**{name: [1] for name in NAMES})] * 2)
    output = command("inspect", path)[1]
    assert "[bold]x[/]" in output and r"\x1b[2J" in output and "猫: 🐈" in output
    assert sorted(next(iter(suggested_loader(output, tmp_path)))) == sorted(NAMES)

    os.truncate(path, path.stat().st_size - 1)
    output += command("verify", path, "--workers=0")[1]
    failed = subprocess.run(
        [sys.executable, "-m", "loader", "inspect", path], env=environment(), capture_output=True, text=True
    )
    assert failed.returncode == 1 and r"odd \x1b[31m name, record 1" in failed.stderr
    assert (output + failed.stderr).replace("\n", "").isprintable()


def test_verify_passes_sound_files_with_optional_features(mixed_folder):
    assert command("verify", mixed_folder) == (0, "OK: 1,108 records in 5 files\n")


@pytest.mark.parametrize("workers", [0, 2])
def test_verify_lists_every_bad_file_and_record(tmp_path, workers):
    def frame(i):
        return (
            tfrecord_frame(example(id=[i]))[:-4] + bytes(4) if i % 3 == 1 else tfrecord_frame(example(id=[i]))
        )

    write_frames(tmp_path / "1", map(frame, range(3500)))
    write_frames(tmp_path / "2", [frame(0), frame(0)[:-1]])
    (tmp_path / "3").write_text("notes")
    write_tfrecord(tmp_path / "4", [example(id=[1]), example(id=[b"text"])])
    status, output = command("verify", tmp_path, f"--workers={workers}")
    cut_off, unknown, *records, mistyped, summary = output.splitlines()
    assert cut_off.startswith(f"{tmp_path}/2, record 1") and unknown.startswith(
        f"{tmp_path}/3: is in no known"
    )
    assert [line.split(", ")[1] for line in records] == [f"record {i}" for i in range(1, 3500, 3)]
    assert mistyped.startswith(f"{tmp_path}/4, record 1") and all("CRC" in line for line in records)
    assert (status, summary) == (
        1,
        "FAILED: 1,168 bad of 3,502 records in 2 files; 2 more files could not be read at all",
    )


def test_verify_holds_records_to_a_configs_fields(tmp_path):
    write_tfrecord(tmp_path / "data", [example(id=[i]) for i in (1, 256, 2)])
    (tmp_path / "config.yaml").write_text("dataset: {files: data, fields: {id: {dtype: uint8}}}")
    status, output = command("verify", tmp_path / "config.yaml", "--workers=0")
    assert status == 1 and "record 1, byte" in output and "256 does not fit in uint8" in output


def test_empty_files_are_no_fault(tmp_path):
    (tmp_path / "empty").touch()
    assert command("verify", tmp_path, "--workers=0") == (0, "OK: 0 records in 1 file\n")
    assert "0 records in 1 file" in command("inspect", tmp_path)[1]


def test_inspect_suggests_a_config_that_reads_nulls_and_verify_goes_on_past_a_damaged_shard(tmp_path):
    folder = write_kind(tmp_path / "data", "parquet")
    pq.write_table(pa.table({"id": [None, 1], "tokens": [[1, None], None]}), folder / "part-9.parquet")
    report = json.loads(command("inspect", folder, "--json")[1])
    assert (report["format"], report["records"]) == ("parquet", 302)
    assert [field["default"] for field in report["config"]["dataset"]["fields"].values()] == [0, 0]

    for name in ("part-1.parquet", "part-4.parquet"):
        (folder / name).write_bytes(b"PAR1" + b"\xff" * 40 + (folder / name).read_bytes()[44:])
    status, output = command("verify", folder, "--workers", 0)
    assert status == 1 and "2 parts of a file could not be read" in output
    assert "part-1.parquet: can't be read" in output and "part-4.parquet: can't be read" in output
