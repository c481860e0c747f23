import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import eventually
from workers.io.files import open_file
from workers.protocol.messages import Caller
from workers.runtime.scheduler import Scheduler, long_activity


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
        activity = eventually(lambda: long_activity(scheduler))
        released.set()
    assert (activity.method, activity.path) == ("index", __file__) and "released.wait()" in activity.stack
    eventually(lambda: long_activity(scheduler) is None)
