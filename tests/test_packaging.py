import os
import site
import subprocess
import sys

import pytest

from loader.cluster.protocol import failure_to_start
from tests.helpers import ROOT, environment, python_command, run


def test_importing_and_reading_in_process_start_nothing(mixed_folder):
    script = """
        import sys, threading, psutil
        import loader
        assert threading.active_count() == 1
        list(loader.Loader(loader.Dataset(sys.argv[1], fields=["id"]), 100, workers=0))
        print(sorted({"ray", "torch", "ml_dtypes"} & set(sys.modules)), psutil.Process().children())
    """
    assert run(python_command(script, mixed_folder)) == "[] []\n"


@pytest.mark.parametrize("own", ["workers.py", "workers/__init__.py"])
def test_a_users_workers_module_is_named_and_not_run(tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("print('theirs ran')")
    result = as_if_installed("import loader", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    hider = tmp_path / own.removesuffix("/__init__.py")
    assert f"ImportError: {hider} hides Shardloader's own package 'workers'. Rename it" in result.stderr


def test_a_folder_of_that_name_with_no_code_hides_nothing(tmp_path):
    (tmp_path / "workers").mkdir()
    assert as_if_installed("import loader", tmp_path).returncode == 0


def test_the_command_names_a_users_loader_module(tmp_path):
    (tmp_path / "loader.py").touch()
    result = as_if_installed("import _shardloader_command as command; command.main()", tmp_path)
    assert result.stderr.startswith(f"error: {tmp_path}/loader.py hides Shardloader's own package 'loader'.")


def test_workers_that_dont_start_blame_a_module_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Check that every node has shardloader" in str(failure_to_start("no module"))
    (tmp_path / "workers.py").touch()
    assert f"where {tmp_path}/workers.py hides Shardloader's own" in str(failure_to_start("no module"))


def as_if_installed(script, folder):
    """Without the hook of an editable install, which would win over anything in the folder."""
    paths = os.pathsep.join([str(ROOT), *site.getsitepackages()])
    command = [sys.executable, "-S", "-c", script]
    return subprocess.run(
        command, cwd=folder, env=environment(PYTHONPATH=paths), capture_output=True, text=True
    )
