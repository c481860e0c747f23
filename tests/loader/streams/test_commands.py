"""Streams and token files in configs, in the commands and with a service."""

import itertools
import json

import pytest
from typer.testing import CliRunner

from loader import ConfigError, Dataset, Loader
from loader.cli import app
from tests.fixtures.write_tokens import FOLDER
from tests.helpers import digest, digests
from tests.loader.streams.corpus import write_config


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.output + str(result.exception or "")


def test_a_config_gives_what_python_does(tmp_path):
    web = Dataset(write_config(tmp_path).parent / "web.jsonl").stream(block_size=200).pack("tokens", 9)
    books = Dataset.tokens(FOLDER / "dolma-uint16.npy", 9, stride=8)
    weights = {0: {"web": 0.8, "books": 0.2}, 100: {"web": 0.5, "books": 0.5}}
    expected = Loader(Dataset.mix({"web": web, "books": books}, weights), 4, shuffle=True, workers=0)
    found = Loader.from_config(tmp_path / "train.yaml", workers=0, steps_per_epoch=50)
    assert digests(found) == list(map(digest, itertools.islice(expected, 50)))


def test_run_verify_and_inspect_take_a_stream(tmp_path):
    config = write_config(tmp_path)
    assert "Give --steps-per-epoch" in command("run", config)
    output = command("run", config, "--trainers=2", "--steps-per-epoch=30", "--epochs=2", "--workers=0")
    assert "60 steps each" in output and "480 records" in output and "OK: the trainers took equal" in output
    assert "OK: " in command("verify", config, "--workers=0")
    assert json.loads(command("inspect", config, "--json"))["format"] == "jsonl/json + tokens"


def test_token_files_run_and_have_a_manifest(tmp_path):
    (config := tmp_path / "a.yaml").write_text(
        f"batch_size: 3\ndataset:\n  tokens: {{files: '{FOLDER}/*-uint16.*', length: 5}}"
    )
    assert "42 records in" in (output := command("run", config, "--workers=0")) and "exactly once" in output
    assert "42 records in 2 files" in command("index", config, "-o", tmp_path / "a.manifest", "--workers=0")
    listed = Loader(Dataset(tmp_path / "a.manifest"), 3, workers=0)
    assert digests(listed) == digests(Loader.from_config(config, workers=0))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("{files: web.jsonl, stream: yes please}", "line 2.*Give true, false or its options"),
        ("{files: web.jsonl, pack: {field: tokens}}", "line 2.*'pack' has no 'length'"),
        ("{tokens: web.jsonl, length: 3}", "line 2.*tokens has its own files and options"),
        ("{tokens: {files: web.jsonl, lenght: 3}}", "Did you mean 'length'"),
        ("{mix: {datasets: {a: {files: web.jsonl}}, weights: {b: 1}}}", "line 2.*weights has 'b'"),
    ],
)
def test_a_mistake_in_a_config_names_its_line(tmp_path, dataset, message):
    write_config(tmp_path).write_text(f"batch_size: 1\ndataset: {dataset}")
    with pytest.raises(ConfigError, match=message):
        Loader.from_config(tmp_path / "train.yaml")
