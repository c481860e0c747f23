"""hf://, through huggingface_hub's own filesystem and a mock of the Hub."""

import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

import pytest

from loader import DataError, Dataset, Loader
from tests.stores import Front, files_in

hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")
FILES, TOKEN = 40, "hf_secret"


@pytest.fixture
def front(tmp_path, monkeypatch):
    def tag(path):
        return hashlib.sha1(path.read_bytes()).hexdigest()

    def described(path):
        name = str(path.relative_to(tmp_path))
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        return {"type": "file", "path": name, "size": path.stat().st_size, "oid": tag(path)}

    def answer(request):
        route = unquote(urlsplit(request.path).path)
        if not route.startswith(("/api/", "/datasets/")):
            return files_in(tmp_path)(request)
        if not (found := re.fullmatch(r"(/api)?/datasets/me/repo(?:/(\w+)/(?:main|v1)/?(.*))?", route)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        path = tmp_path / (found[3] or "")
        if not path.exists():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if found[2] == "resolve":
            if request.headers["Authorization"] != f"Bearer {TOKEN}":
                return 401, {}, b""
            return 302, {"Location": f"/{found[3]}", "X-Linked-ETag": f'"{tag(path)}"'}, b""
        body = list(map(described, path.iterdir())) if found[2] == "tree" else {"id": "me/repo"}
        return 200, {"Content-Type": "application/json"}, json.dumps(body).encode()

    (tmp_path / "data").mkdir()
    for number in range(FILES):
        (tmp_path / f"data/{number}.jsonl").write_text(f'{{"x": {number}}}')
    with Front(answer) as front:
        endpoint = f"http://{front.address}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HTTPS_PROXY", endpoint)  # so that nothing can go to the real one
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield front


def values(data):
    return [x for batch in Loader(data, 1, workers=0) for x in batch["x"].tolist()]


def api_calls(front):
    return sum(" /api/" in request for request in front.requests)


@pytest.mark.parametrize("files", ["", "/data", "/data/*.jsonl", "@v1/**/*.jsonl", "/data/{0..39}.jsonl"])
def test_the_api_is_called_a_few_times_to_list_and_never_to_read(front, files):
    data = Dataset(f"hf://datasets/me/repo{files}")
    assert len(data) == FILES and api_calls(front) <= 6
    front.requests.clear()
    assert values(data) == list(range(FILES)) and api_calls(front) == 0


def test_a_file_is_pinned_by_its_content(front, tmp_path):
    data = Dataset("hf://datasets/me/repo/data")
    assert data.schema
    (tmp_path / "data/3.jsonl").touch()
    assert values(data) == list(range(FILES))
    (tmp_path / "data/3.jsonl").write_text('{"x": 4}')
    with pytest.raises(DataError, match=r"3.jsonl: is no longer the file"):
        values(data)
    (tmp_path / "data/99.jsonl").write_text('{"x": 99}')
    assert sum(values(Dataset("hf://datasets/me/repo/data"))) == sum(range(FILES)) + 1 + 99


def test_what_is_missing_or_denied_is_explained(front, monkeypatch):
    for files in ("me/repo/data/x.jsonl", "me/other/data"):
        with pytest.raises(DataError, match="no such file or folder"):
            Dataset(f"hf://datasets/{files}")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(DataError, match="Set HF_TOKEN"):
        len(Dataset("hf://datasets/me/repo/data"))
    token_given = hub.HfFileSystem(token=TOKEN)
    assert len(Dataset("datasets/me/repo/data", filesystem=token_given)) == FILES
