"""The one policy for trying again, and the types of error that it goes by."""

import gc
import random
import time
import weakref

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

from loader import DataError, Dataset, Loader
from tests.kinds import write_kind
from tests.stores import Front
from workers.common.retry import Backoff, polling, retrying


def giving(*outcomes):
    left = iter(outcomes)

    def work():
        if isinstance(outcome := next(left), Exception):
            raise outcome
        return outcome

    return work


def is_busy(outcome):
    return outcome == "busy" or isinstance(outcome, BlockingIOError)


def test_pauses_grow_and_fill_a_thirtieth_of_the_timeout_without_the_global_generator():
    before = random.getstate()
    pauses = list(iter(Backoff(300, counts_attempts=False).next_pause, 0))
    assert sum(pauses) == pytest.approx(10) and pauses[0] <= 0.05 and 1 <= max(pauses) <= 2
    assert random.getstate() == before


@pytest.mark.parametrize("counts_attempts", [True, False])
def test_a_slow_attempt_uses_up_the_time_only_if_attempts_count(monkeypatch, counts_attempts):
    backoff = Backoff(300, counts_attempts)
    assert backoff.next_pause()
    later = time.monotonic() + 11
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert bool(backoff.next_pause()) != counts_attempts


def test_answers_and_errors_are_both_tried_again():
    retries = []
    assert retrying(giving("busy", BlockingIOError(), 7), 300, is_busy, lambda: retries.append(1)) == 7
    assert len(retries) == 2
    with pytest.raises(KeyError):
        retrying(giving(KeyError(), 7), 300, is_busy, pytest.fail)


def test_the_last_outcome_stands_when_the_time_is_up():
    assert retrying(giving("busy", 7), 0, is_busy, pytest.fail) == "busy"
    with pytest.raises(BlockingIOError):
        retrying(giving(BlockingIOError(), 7), 0, is_busy, pytest.fail)


def test_an_answer_is_freed_without_the_garbage_collector():
    """Or its buffer could not be lent again."""
    gc.disable()
    try:
        answer = weakref.ref(retrying(lambda: np.zeros(1), 300, lambda _: False, pytest.fail))
        assert answer() is None
    finally:
        gc.enable()


def test_polling_waits_out_only_the_named_errors_and_not_for_ever():
    assert polling(giving(BlockingIOError(), KeyError(), 7), 60, 0, BlockingIOError, KeyError) == 7
    with pytest.raises(KeyError):
        polling(giving(KeyError(), 7), 60, 0, BlockingIOError)
    with pytest.raises(BlockingIOError):
        polling(giving(BlockingIOError(), 7), 0, 0, BlockingIOError)


@pytest.mark.parametrize("status", [401, 403])
def test_a_web_servers_denial_is_explained_and_not_tried_again(status):
    with Front(lambda request: (status, {}, b"")) as front:
        with pytest.raises(DataError, match=f"status {status}. Check the URL's user and password"):
            Dataset(f"http://{front.address}/part.jsonl")
        assert len(front.requests) == 1


class Denying(LocalFileSystem):
    def cat_file(self, *arguments, **options):
        raise OSError("AWS Error ACCESS_DENIED during GetObject operation")


def test_a_denial_that_a_filesystem_gives_only_as_text_is_explained(tmp_path):
    data = Dataset(str(write_kind(tmp_path, "jsonl")), filesystem=Denying())
    with pytest.raises(DataError, match=r"host \S+: AWS Error ACCESS_DENIED .* Check the credentials"):
        list(Loader(data, 10, workers=0, timeout=1))
