"""A store that is busy is waited for, as long as it asks and `timeout` allows."""

import itertools
import time
from email.utils import formatdate

import fsspec
import pytest

from loader import DataError, Dataset, Loader
from tests.helpers import python_command, run
from tests.stores import Front, files_in, mock_gcs, s3_at

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
STORES = {
    "http": lambda address: Dataset(f"http://{address}/data/a"),
    "s3": lambda address: Dataset(f"s3://anonymous@data/a?endpoint_override=http://{address}"),
    "pyarrow": lambda address: Dataset("data/a", filesystem=s3_at(address)),
    "fsspec": lambda address: Dataset(f"http://{address}/data/a", filesystem=fsspec.filesystem("http")),
}


@pytest.fixture
def front(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text('{"x": 7}')
    with Front(files_in(tmp_path)) as front:
        yield front


def be_busy(front, seconds, status=503, headers=dict):
    """From the next request on. Gives the list of the times of the requests."""
    usual, times = front.answer, []

    def answer(request):
        times.append(time.monotonic())
        return (status, headers(), SLOW_DOWN) if times[-1] < times[0] + seconds else usual(request)

    front.answer = answer
    return times


def values(data, **options):
    with Loader(data, 1, **{"workers": 0} | options) as loader:
        return [int(batch["x"][0]) for batch in loader]


@pytest.mark.parametrize(("store", "status"), [("http", 503), ("http", 429), ("s3", 503), ("pyarrow", 503)])
def test_throttling_is_waited_out_for_far_longer_than_a_failure(front, store, status):
    data = STORES[store](front.address)
    assert data.schema
    times = be_busy(front, 3, status)
    assert values(data, timeout=12) == [7]  # which gives a failure 0.4 s
    assert len(times) < 40


def test_gcs_is_waited_for_too(tmp_path):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/a").write_text('{"x": 7}')
    script = """
        import loader, sys
        from workers.io.stores.retry import within
        with within(30):
            print(len(loader.Dataset(sys.argv[1])))
    """
    with Front(mock_gcs(tmp_path)) as front:
        be_busy(front, 12)
        assert (
            run(python_command(script, f"gs://bucket/a?endpoint_override={front.address}&scheme=http"))
            == "1\n"
        )


@pytest.mark.parametrize(
    ("store", "status", "is_date"), [("http", 429, False), ("http", 403, True), ("s3", 503, False)]
)
def test_no_request_comes_before_retry_after(front, store, status, is_date):
    data = STORES[store](front.address)
    assert data.schema
    times = be_busy(
        front,
        0.5,
        status,
        lambda: {"Retry-After": formatdate(time.time() + 2.5, usegmt=True) if is_date else 1},
    )
    assert values(data) == [7] and times[1] - times[0] >= 1


def test_retry_after_is_found_in_a_filesystems_error(front):
    pytest.importorskip("aiohttp")
    data = STORES["fsspec"](front.address)
    assert data.schema
    usual, times = front.answer, []

    def answer(request):
        if request.command == "HEAD":
            return usual(request)
        times.append(time.monotonic())
        return (429, {"Retry-After": 1}, b"") if len(times) == 1 else usual(request)

    front.answer = answer
    assert values(data) == [7] and times[1] - times[0] >= 1


def test_a_retry_after_that_means_nothing_is_passed_over(front):
    texts = itertools.cycle(["soon", "-1", "1.5e9", "Mon, 99 Jan 99999 00:00:00 GMT"])
    be_busy(front, 1, 503, lambda: {"Retry-After": next(texts)})
    assert values(STORES["http"](front.address)) == [7]


@pytest.mark.parametrize("executor", ["inline", "threads"])
def test_throttling_that_outlasts_the_timeout_is_named_and_a_longer_one_rides_it_out(front, executor):
    data = STORES["http"](front.address)
    assert data.schema
    options = {"workers": 1, "executor": "threads"} if executor == "threads" else {}
    be_busy(front, 6)
    with pytest.raises(DataError, match=r"data/a: .* status 503. The store has been throttling .* timeout="):
        values(data, timeout=4, on_error="skip", **options)
    assert values(data, timeout=30, **options) == [7]


def test_a_pause_longer_than_the_timeout_is_named_at_once_and_not_cut_short(front):
    data = STORES["http"](front.address)
    assert data.schema
    times = be_busy(front, 3600, 429, lambda: {"Retry-After": 3600})
    with pytest.raises(DataError, match="asks for a pause of 3,600 s"):
        values(data, timeout=30)
    assert len(times) == 1
