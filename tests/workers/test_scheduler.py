import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import eventually
from workers.io.files import open_file
from workers.protocol.messages import Caller, UnknownTreeError
from workers.runtime.scheduler import Scheduler


def order_of(callers, first):
    """In which waiting calls are served, after `first` has had a long turn."""
    scheduler, served, all_wait = Scheduler(), [], threading.Event()
    with ThreadPoolExecutor(len(callers) + 1) as threads:
        threads.submit(scheduler.take, first, "read", lambda: (all_wait.wait(), time.sleep(0.2)))
        eventually(lambda: scheduler.current)
        for count, caller in enumerate(callers, start=1):
            threads.submit(scheduler.take, caller, "read", lambda caller=caller: served.append(caller))
            eventually(lambda count=count: scheduler.waiting == count)
        all_wait.set()
    return served


def test_a_call_knows_how_long_it_waited_for_other_callers_and_not_for_its_own():
    scheduler, all_wait, first = Scheduler(), threading.Event(), Caller("job", "first")
    with ThreadPoolExecutor(3) as threads:
        threads.submit(scheduler.take, first, "read", lambda: (all_wait.wait(), time.sleep(0.2)))
        eventually(lambda: scheduler.current)
        own, other = (
            threads.submit(scheduler.take, caller, "read", lambda: scheduler.current.behind_others)
            for caller in (first, Caller("job", "second"))
        )
        eventually(lambda: scheduler.waiting == 2)
        all_wait.set()
    assert own.result() < 0.2 <= other.result()


def test_a_job_with_many_ranks_does_not_crowd_out_one_that_came_later():
    crowd, late = [Caller("large", f"rank {rank}") for rank in range(4)], [Caller("small", "only")] * 2
    assert order_of(crowd + late, first=crowd[0])[:2] == late


def test_within_a_job_the_loader_that_has_had_less_goes_first():
    train, validation = Caller("job", "train"), Caller("job", "validation")
    assert order_of([train, train, validation], first=train) == [validation, train, train]


def test_an_error_reaches_its_caller_and_the_next_call_is_served():
    scheduler, caller = Scheduler(), Caller("job", "loader")
    with pytest.raises(ZeroDivisionError):
        scheduler.take(caller, "read", lambda: 1 / 0)
    assert scheduler.take(caller, "read", lambda: 7) == 7


def test_a_blocked_call_shows_its_file_and_its_line():
    def blocked():
        with open_file(__file__):
            released.wait()

    scheduler, released = Scheduler(), threading.Event()
    with ThreadPoolExecutor() as threads:
        threads.submit(scheduler.take, Caller("job", "loader"), "index", blocked)
        activity = eventually(scheduler.long_activity)
        released.set()
    assert (activity.method, activity.path) == ("index", __file__) and "released.wait()" in activity.stack
    eventually(lambda: scheduler.long_activity() is None)


def test_indexing_holds_up_only_those_who_want_the_same_file():
    scheduler, released, first = Scheduler(), threading.Event(), Caller("a", "a")
    other = Caller("b", "b")
    with ThreadPoolExecutor() as threads:
        threads.submit(scheduler.take_aside, first, "index", released.wait, ["large"])
        try:
            assert eventually(scheduler.long_activity).method == "index"
            same = threads.submit(scheduler.take_aside, other, "index", released.is_set, ["large", "small"])
            assert scheduler.take(other, "read", lambda: 1) == 1
            assert scheduler.take_aside(other, "index", lambda: 2, ["small"]) == 2
        finally:
            released.set()
    assert same.result()


def test_a_loader_that_closes_is_answered_at_once_and_its_waiting_calls_never_run():
    scheduler, released, ran = Scheduler(), threading.Event(), []
    closing, other = Caller("job", "closing"), Caller("job", "other")
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(scheduler.take_aside, closing, "index", released.wait)]
        try:
            eventually(scheduler.long_activity)
            calls.append(threads.submit(scheduler.take, closing, "read", released.wait))
            eventually(lambda: scheduler.current)
            calls.append(threads.submit(scheduler.take, closing, "read", lambda: ran.append(closing)))
            threads.submit(scheduler.take, other, "read", lambda: ran.append(other))
            eventually(lambda: scheduler.waiting == 2)
            scheduler.abandon("closing")
            assert [type(call.exception(30)) for call in calls] == [UnknownTreeError] * 3
        finally:
            released.set()
    assert scheduler.take(other, "read", ran.copy) == [other]
