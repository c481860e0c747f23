import ast
import site
import sys
import tarfile
import venv
import zipfile

import loader
from tests.helpers import ROOT, python_command, run


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module


def importers_of(package):
    paths = [*ROOT.glob("loader/**/*.py"), *ROOT.glob("workers/**/*.py")]
    return {
        str(p.relative_to(ROOT))
        for p in paths
        if any(name.split(".")[0] == package for name in imports_of(p))
    }


def test_workers_never_import_loader():
    assert {path.split("/")[0] for path in importers_of("loader")} == {"loader"}


def test_only_the_service_and_the_actor_know_ray():
    others = {path for path in importers_of("ray") if not path.startswith("loader/service/")}
    assert others == {"workers/actor.py"}


def test_only_the_torch_output_imports_torch():
    assert importers_of("torch") == {"loader/torch_output.py"}
    assert not importers_of("lightning") | importers_of("accelerate") | importers_of("jax")


def test_importing_and_reading_in_process_start_nothing(mixed_folder):
    script = """
        import sys, threading, psutil
        import loader
        assert threading.active_count() == 1
        list(loader.Loader(loader.Dataset(sys.argv[1], fields=["id"]), 100, workers=0))
        print(sorted({"ray", "torch", "ml_dtypes"} & set(sys.modules)), psutil.Process().children())
    """
    assert run(python_command(script, mixed_folder)) == "[] []\n"


def test_all_that_is_public_is_documented():
    assert all(getattr(loader, name).__doc__ for name in loader.__all__)


def test_a_wheel_built_from_the_sdist_runs_the_main_job_outside_the_checkout(mixed_folder, tmp_path):
    run(
        python_command("import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])", tmp_path),
        cwd=ROOT,
    )
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if ".venv" in name]
    pip = [sys.executable, "-m", "pip"]
    run([*pip, "wheel", "--no-build-isolation", "--no-deps", "--no-index", "-w", tmp_path, sdist])
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.split("/")[0].split(".")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert tops == {"loader", "workers", "_shardloader_native", "shardloader-0"}

    # The dependencies come from this environment's folder. Its .pth files, and so the checkout, do not.
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run([*pip, "--python", python, "install", "--no-deps", "--no-index", wheel], PYTHONPATH="")
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    outside = {"cwd": tmp_path, "PYTHONPATH": "", "SHARDLOADER_CACHE_DIR": tmp_path / "cache"}
    where = run(
        [python, "-c", "import loader, _shardloader_native as n; print(loader.__file__, n.__file__)"],
        **outside,
    )
    assert all(path.startswith(str(packages)) for path in where.split())
    output = run(
        [tmp_path / "env/bin/loader", "run", mixed_folder, "--field=tokens", "--trainers=2"], **outside
    )
    assert "OK: every record arrived exactly once" in output
