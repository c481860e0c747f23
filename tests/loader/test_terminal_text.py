"""No control character from a file's name or its data reaches the terminal raw."""

import gc
import logging
import os
import pickle
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from loader import ConfigError, DataDesc, DataError, Dataset, Loader, LoaderError, Writer
from loader.cli import app
from tests.helpers import environment, python_command
from tests.images import encoded, scene
from tests.writers import example, write_tfrecord

# Escape, bell, return, backspace, delete, the one-byte CSI and a change of direction.
ODD = "\x1b]0;x\x07\r\x08\x7f\x9b\N{RIGHT-TO-LEFT OVERRIDE}"
SHOWN = r"\x1b]0;x\x07\r\x08\x7f\x9b\u202e"


def assert_is_escaped(text):
    assert SHOWN in text and text.replace("\n", "").isprintable()


def test_an_error_escapes_a_files_name_and_keeps_it_exact_in_path(tmp_path):
    path = tmp_path / os.fsdecode(f"{ODD}\n".encode() + b"\xff")
    path.write_text("notes")
    with pytest.raises(DataError) as refused:
        len(Dataset(tmp_path))
    for error in (refused.value, pickle.loads(pickle.dumps(refused.value))):
        assert SHOWN + r"\n\udcff: is in no known format" in str(error) and error.path == str(path)


def test_errors_of_every_kind_are_escaped(tmp_path):
    def kinds(base):
        return [base, *(kind for each in base.__subclasses__() for kind in kinds(each))]

    for kind in kinds(LoaderError):
        error = kind.__new__(kind)
        DataError.__init__(error, ODD) if issubclass(kind, DataError) else Exception.__init__(error, ODD)
        assert str(error) == SHOWN
    with pytest.raises(ConfigError) as refused:
        Loader.from_config(tmp_path / f"{ODD}.yaml")
    assert_is_escaped(str(refused.value))


def test_a_users_exception_that_quotes_the_data_is_escaped_and_keeps_its_lines():
    def refuse(record):
        raise ValueError(record["text"])

    with pytest.raises(DataError) as refused:
        Dataset.from_arrays({"text": [ODD]}).map(refuse)[0]
    assert_is_escaped(str(refused.value))
    assert "\nValueError: " in str(refused.value)


def test_names_in_any_script_stay_as_they_are(tmp_path):
    path = tmp_path / "猫\N{IDEOGRAPHIC SPACE}é\N{NO-BREAK SPACE}می\N{ZERO WIDTH NON-JOINER}خواهم 🐈"
    path.write_text("notes")
    with pytest.raises(DataError) as refused:
        len(Dataset(path))
    assert str(refused.value).startswith(f"{path}: ")


def test_warnings_are_escaped(tmp_path):
    path = write_tfrecord(tmp_path / f"{ODD}.tfrecord", [example(id=[1])] * 3)
    (tmp_path / f"{ODD}.tfrecord.idx").write_text("5 5\n")
    with pytest.warns(UserWarning) as heard:
        len(Dataset(path))
        Writer(tmp_path / f"new{ODD}.tfrecord", format="tfrecord").write({"id": 1})
        gc.collect()
    assert len(heard) == 2
    for each in heard:
        assert_is_escaped(str(each.message))


def test_logs_and_reprs_are_escaped(tmp_path, caplog):
    logging.getLogger("shardloader").warning("%s: stalled in %s", "train", ODD)
    assert caplog.messages == [f"train: stalled in {SHOWN}"]
    data = Dataset(write_tfrecord(tmp_path / ODD, [example(**{ODD: [1]})]))
    loader = Loader(data, 1, workers=0)
    for each in (data, data.schema, loader, next(iter(loader)), DataDesc(ODD, (1,))):
        assert_is_escaped(repr(each))


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", "data"],
        ["preview", "data", "-o", f"{ODD}.png"],
        ["pack", "data", f"packed{ODD}", "--format=tfrecord"],
        ["verify", ".", "--workers=0"],
    ],
    ids=lambda words: words[0],
)
def test_commands_escape_what_they_print(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    write_tfrecord(tmp_path / "data", [example(**{ODD: [encoded(scene(4, 4))]})])
    (tmp_path / ODD).write_text("notes")
    assert_is_escaped(CliRunner().invoke(app, words, catch_exceptions=False).output)


def test_on_a_terminal_the_progress_bar_still_draws_and_what_is_printed_under_it_is_escaped():
    script = f"""
        from loader.cli import app, main
        from loader.cli.common import print_table, progress_bar

        @app.command()
        def show():
            with progress_bar() as progress:
                progress.add_task("records", total=1)
                print({ODD!r})
            print_table([{{"name": {ODD!r}}}])

        main()
    """
    ours, theirs = pty.openpty()
    command, shown = python_command(script, "show"), b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment(TERM="xterm")) as process:
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal ends
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    assert process.returncode == 0 and shown.count(SHOWN.encode()) == 2 and b"\x1b]0" not in shown
    assert b"\x1b[?25l" in shown and rb"\x1b[" not in shown


def test_a_command_runs_with_its_output_closed():
    command = ["sh", "-c", '"$0" -m loader --version >&-', sys.executable]
    assert subprocess.run(command, env=environment()).returncode == 0
