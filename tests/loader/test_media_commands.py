"""Tables, sounds, clips and boxes in configs, and in `inspect`, `verify` and `preview`."""

import json
import os

import numpy as np
import pytest
import yaml
from PIL import Image as Pillow
from typer.testing import CliRunner

from loader import Audio, Dataset, Field, File, Loader, RandomFlip, Video
from loader.cli import app
from tests.helpers import digests
from tests.media import sound_file, tone, video_file, write_coco, write_speech
from tests.writers import tar_bytes


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, (result.output, result.exception)
    return result.output


def config(dataset, **options):
    with open("config.yaml", "w") as file:
        file.write(
            f"{{dataset: {dataset}, batch_size: 2, {', '.join(f'{k}: {v}' for k, v in options.items())}}}"
        )
    return "config.yaml"


def assert_same(dataset, data):
    assert digests(Loader.from_config(config(dataset), workers=0)) == digests(Loader(data, 2, workers=0))


def sheet(*arguments):
    command("preview", *arguments)
    return np.asarray(Pillow.open("preview.png")).astype(int)


def test_a_tables_options_in_a_config(tmp_path):
    (tmp_path / "t.txt").write_bytes("é:1:\nb::f\n".encode("cp1252"))
    fields = {"no": "no", "x": Field(["1", "c"], dtype="int16", base=16)}
    assert_same(
        "{files: t.txt, separator: ':', header: [no, 1, c], encoding: cp1252, default: -1, "
        "fields: {no: no, x: {source: [1, c], dtype: int16, base: 16}}}",
        Dataset(
            "t.txt", separator=":", header=["no", "1", "c"], encoding="cp1252", default=-1, fields=fields
        ),
    )


def test_sounds_clips_and_whole_files_in_a_config(tmp_path):
    manifest = write_speech(tmp_path)
    audio = Audio(File("audio_filepath"), offset=0.1, duration="duration", crop=0.125)
    assert_same(
        "{files: manifest.json, decode: {audio: {source: {column: audio_filepath}, "
        "offset: 0.1, duration: duration, crop: 0.125}}}",
        Dataset(manifest).decode(audio=audio),
    )
    (tmp_path / "a.mp4").write_bytes(video_file())
    assert_same(
        "{from_files: '*.mp4', decode: {data: {frames: 2, start: 3, ops: [RandomFlip]}}}",
        Dataset.from_files("*.mp4").decode(data=Video(None, RandomFlip(), frames=2, start=3)),
    )
    report = json.loads(command("inspect", "config.yaml", "--json"))
    assert (report["format"], report["bytes"]) == ("files", os.path.getsize("a.mp4"))
    assert report["fields"]["data"]["shape"] == [2, None, None, 3]


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ("t.tsv", ["--header", "false"]),
        ("coco.json", []),
        ("parts", []),
        ("sounds", ["--format", "audiofolder"]),
    ],
)
def test_the_config_that_inspect_suggests_reads_every_record(tmp_path, files, flags):
    (tmp_path / "t.tsv").write_text("1\t\t007\n2\t5\tb\n")
    write_coco(tmp_path / "coco.json", tmp_path / "sounds")
    (tmp_path / "sounds/metadata.csv").write_text("file_name,n\n0.jpg,\n1.jpg,2\n")
    (tmp_path / "parts/year=2024").mkdir(parents=True)
    (tmp_path / "parts/year=2024/0.json").write_text('[{"a": 1}, {"a": null}]')
    report = json.loads(command("inspect", files, *flags, "--json"))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(report["config"]))
    assert (
        sum(batch.mask.sum() for batch in Loader.from_config("config.yaml", workers=0))
        == report["records"]
        > 1
    )
    assert command("verify", files, *flags, "--workers", 0).startswith("OK")


def test_verify_lists_bad_rows_and_sounds(tmp_path):
    (tmp_path / "a.wav").write_bytes(data := sound_file(tone(1), format="WAV"))
    (tmp_path / "b.wav").write_bytes(data[:999])
    (tmp_path / "t.csv").write_text("path,n\na.wav,1\nb.wav,2\na.wav\n" + "a.wav,3\n" * 3)
    output = command(
        "verify",
        config("{files: t.csv, decode: {audio: {source: {column: path}, mono: true}}}"),
        "--workers",
        0,
        status=1,
    )
    first, second, summary = output.splitlines()
    assert "line 3" in first and "b.wav', which is cut off" in first and "line 4" in second
    assert summary.startswith("FAILED: 2 bad of 6")


def test_preview_draws_a_box_around_its_object(tmp_path):
    write_coco(tmp_path / "coco.json", tmp_path)
    decode = "{image: {source: {column: file_name}, ops: [{RandomFlip: 1}]}, "
    decode += "boxes: {like: image}}"
    tile = sheet(config(f"{{files: coco.json, decode: {decode}}}"))[8:136, 8:168]
    y, x = np.nonzero((tile == (0, 255, 0)).all(axis=2))
    assert np.abs(np.array([x.min(), y.min(), x.max(), y.max()]) - [116, 16, 140, 40]).max() <= 1
    assert tile[28, 128].min() > 150


def test_preview_draws_waveforms_in_a_configs_batches(tmp_path):
    write_speech(tmp_path)
    dataset = "{files: manifest.json, decode: {audio: {source: {column: audio_filepath}, mono: true}}}"
    path = config(dataset, batching="{TokenBudget: {field: audio, budget: 20000}}")
    batches = list(Loader.from_config(path, workers=0, batch_size=9))
    assert f"step 1 of {len(batches)} to preview.png: {len(batches[1].index)} rows" in command(
        "preview", path, "--step", 1, "--batch-size", 9
    )
    y, _ = np.nonzero((sheet(path)[8:168, 8:168] == (30, 80, 200)).all(axis=2))
    assert abs(y.min() - 48) <= 1 and abs(y.max() - 112) <= 1  # the tone's peaks are at 0.4


def test_preview_finds_clips_in_files_and_draws_their_frames(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("0.mp4", video_file())]))
    blues = sheet("a.tar", "--batch-size", 1)[60, 80:700:160, 2]
    assert np.abs(blues - 3 * np.array([5, 13, 25, 33])).max() < 12
