import asyncio
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loader import ConfigError, Loader, NameManager, Prefix, StateError


def test_hints_count_up_and_given_names_touch_no_counter():
    names = NameManager()
    asked = [(None, "fc"), ("mine", "fc"), ("", "fc"), (None, "FC")]
    assert [names.get(*each) for each in asked] == ["fc0", "mine", "fc1", "FC0"]
    assert names.counter == {"fc": 2, "FC": 1}
    names.counter["fc"] = 7
    assert pickle.loads(pickle.dumps(names)).get(None, "fc") == "fc7"
    with pytest.raises(ConfigError, match="Give text"):
        names.get(3, "fc")


def test_scopes_nest_survive_exceptions_and_keep_their_counts():
    def name():
        return NameManager.current.get(None, "fc")

    outside, outer, inner = NameManager.current, Prefix("a_"), Prefix("b_")
    with outer:
        assert [name(), inner.with_scope(name), name()] == ["a_fc0", "b_fc0", "a_fc1"]
        with pytest.raises(ZeroDivisionError):
            inner.with_scope(lambda: outer.with_scope(lambda: 1 / 0))
        assert NameManager.current is outer
    assert NameManager.current is outside and outer.with_scope(name) == "a_fc2"
    assert outer.get("given", "fc") == "a_given"
    with pytest.raises(StateError, match="innermost"):
        outer.__exit__()


def test_threads_share_a_manager_without_sharing_names_or_scopes():
    shared, everyone = NameManager(), threading.Barrier(4)

    def work(number):
        with shared, Prefix(f"{number}_"):
            everyone.wait()
            own = NameManager.current.get(None, "x")
            everyone.wait()
        return own, [shared.get(None, "x") for _ in range(5000)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            own, drawn = zip(*threads.map(work, range(4)), strict=True)
    finally:
        sys.setswitchinterval(interval)
    assert own == ("0_x0", "1_x0", "2_x0", "3_x0")
    assert len({name for names in drawn for name in names}) == 20_000


def test_tasks_have_scopes_of_their_own():
    async def work(prefix):
        with Prefix(prefix):
            await asyncio.sleep(0)
            return NameManager.current.get(None, "x")

    async def both():
        return await asyncio.gather(work("a_"), work("b_"))

    assert asyncio.run(both()) == ["a_x0", "b_x0"]


def test_a_subclass_names_loaders_and_their_workers(numbered):
    class Shouting(NameManager):
        def get(self, name, hint):
            return super().get(name, hint).upper()

    with Shouting():
        loaders = [Loader(numbered(10), 2, workers=2, name=name) for name in (None, "train", None)]
    assert [loader.name for loader in loaders] == ["LOADER0", "TRAIN", "LOADER1"]
    assert pickle.loads(pickle.dumps(loaders[2])).name == "LOADER1"
    with loaders[0] as loader:
        list(loader)
    assert (loader.stats()["name"], loader.stats()["worker_names"]) == ("LOADER0", ["WORKER0", "WORKER1"])
