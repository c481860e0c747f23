"""The manual's code runs, its links lead somewhere, and every file in configs/ loads."""

import pickle
import re
import shlex
import shutil
import sys

import pytest
import typer
import yaml

from loader import Loader
from loader.cli import app
from loader.serving.config import read_service
from tests.helpers import ROOT, run, start
from tests.images import encoded, scene
from tests.kinds import WRITERS
from tests.manual import PAGES, blocks, follow
from tests.media import write_coco, write_speech
from tests.remote import Remote
from tests.writers import example, write_tfrecord

LOADER = [sys.executable, "-m", "loader"]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """A copy, with the data that they name."""
    folder = shutil.copytree(ROOT / "configs", tmp_path_factory.mktemp("manual") / "configs")
    (folder / "data/train/cat").mkdir(parents=True)
    (folder / "data/train/cat/0.jpg").write_bytes(encoded(scene(30, 40)))
    (folder / "data/train.csv").write_text("path,label\ncat/0.jpg,3\n")
    write_coco(folder / "data/instances_train.json", folder / "data/coco")
    write_speech(folder / "data")
    (folder / "data/code-0.parquet").write_bytes(WRITERS["parquet"](range(1, 5)))
    for name in ("images-0", "validation-0"):
        write_tfrecord(folder / f"data/{name}.tfrecord", [example(image=[bytes(3072)], **{"class": [1]})])
    for number, name in enumerate(["tokens-0", "tokens-1", "tokens-2", "tokens-3", "web-0"]):
        write_tfrecord(folder / f"data/{name}.tfrecord", [example(tokens=[5] * (number + 1))])
    (folder / "data/books-0.bin").write_bytes(bytes(range(256)) * 9)
    return folder


@pytest.fixture(scope="module")
def reader(configs):
    """A process to run the pages in, with the service that they speak of."""
    server = start([*LOADER, "serve", configs / "service-cluster.yaml"])
    try:
        assert any("Ctrl-C" in line for line in server.stdout), server.stderr.read()
        with Remote() as process:
            process.do("from tests.manual import run_python")
            yield process
    finally:
        server.terminate()
        server.communicate()


@pytest.mark.ray
def test_the_tutorial_prints_what_it_shows_and_resumes_with_each_record_once(tmp_path):
    for printed, shown in follow("tutorial", tmp_path):
        assert printed == shown
    assert printed[-1].endswith("each record once")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != "tutorial" and blocks(page, "(?:python|yaml|sh)")]
)
@pytest.mark.ray
def test_a_pages_code_runs(page, reader, tmp_path):
    if page in ("README", "trainers", "pytorch", "huggingface"):
        pytest.importorskip("transformers" if page == "huggingface" else "torch")
    reader.do("run_python(page, folder)", page=page, folder=tmp_path)
    for block in blocks(page, "sh"):
        lines = (shlex.split(line, comments=True) for line in block.splitlines())
        for name, *arguments in (words[1:] for words in lines if words[:1] == ["loader"]):
            if "HEAD:6379" in block or name == "demo":  # which the tests of clusters and of the demo run
                typer.main.get_command(app).commands[name].make_context(name, arguments)
            else:
                run([*LOADER, name, *arguments], cwd=tmp_path)


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_a_config_gives_batches(name, configs):
    path = configs / name
    content = yaml.safe_load(path.read_text())
    if "dataset" in content:
        loaders = [Loader.from_config(path, workers=0)]
    else:
        loaders = [Loader(**pickle.loads(held), workers=0) for held in read_service(path).loaders.values()]
    assert loaders and all(next(each.forever()).mask.any() for each in loaders)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)]+)\)", PAGES[page].read_text()):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                link
            )


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"(docs/{page}.md)" not in PAGES["README"].read_text()] == ["README"]
