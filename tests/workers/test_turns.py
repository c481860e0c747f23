import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import eventually
from workers.io.files import open_file
from workers.protocol.messages import Caller
from workers.runtime.scheduler import Turns, long_activity


def order_of(callers, first):
    """In which waiting calls are served, after `first` has had a long turn."""
    turns, served, all_wait = Turns(), [], threading.Event()
    with ThreadPoolExecutor(len(callers) + 1) as threads:
        threads.submit(turns.take, first, "read", lambda: (all_wait.wait(), time.sleep(0.2)))
        eventually(lambda: turns.current)
        for count, caller in enumerate(callers, start=1):
            threads.submit(turns.take, caller, "read", lambda caller=caller: served.append(caller))
            eventually(lambda count=count: turns.waiting == count)
        all_wait.set()
    return served


def test_a_call_knows_how_long_it_waited_for_other_callers_and_not_for_its_own():
    turns, all_wait, first = Turns(), threading.Event(), Caller("job", "first")
    with ThreadPoolExecutor(3) as threads:
        threads.submit(turns.take, first, "read", lambda: (all_wait.wait(), time.sleep(0.2)))
        eventually(lambda: turns.current)
        own, other = (
            threads.submit(turns.take, caller, "read", lambda: turns.current.behind_others)
            for caller in (first, Caller("job", "second"))
        )
        eventually(lambda: turns.waiting == 2)
        all_wait.set()
    assert own.result() < 0.2 <= other.result()


def test_a_job_with_many_ranks_does_not_crowd_out_one_that_came_later():
    crowd, late = [Caller("large", f"rank {rank}") for rank in range(4)], [Caller("small", "only")] * 2
    assert order_of(crowd + late, first=crowd[0])[:2] == late


def test_within_a_job_the_loader_that_has_had_less_goes_first():
    train, validation = Caller("job", "train"), Caller("job", "validation")
    assert order_of([train, train, validation], first=train) == [validation, train, train]


def test_an_error_reaches_its_caller_and_the_next_call_is_served():
    turns, caller = Turns(), Caller("job", "loader")
    with pytest.raises(ZeroDivisionError):
        turns.take(caller, "read", lambda: 1 / 0)
    assert turns.take(caller, "read", lambda: 7) == 7


def test_a_blocked_call_shows_its_file_and_its_line():
    def blocked():
        with open_file(__file__):
            released.wait()

    turns, released = Turns(), threading.Event()
    with ThreadPoolExecutor() as threads:
        threads.submit(turns.take, Caller("job", "loader"), "index", blocked)
        activity = eventually(lambda: long_activity(turns))
        released.set()
    assert (activity.method, activity.path) == ("index", __file__) and "released.wait()" in activity.stack
    eventually(lambda: long_activity(turns) is None)
