"""The executors that run in the trainer's process."""

import itertools
import pickle
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import random as imported_random
from random import shuffle as imported_shuffle

import numpy as np
import pytest
import torch
from numpy.random import rand as imported_rand
from torch import rand as imported_torch_rand

from loader import (
    ConfigError,
    DataError,
    Dataset,
    Image,
    Loader,
    RandomFlip,
    RandomResizedCrop,
    WorkerError,
)
from loader.executors.threads import ThreadExecutor
from tests.helpers import digest, digests, eventually, indices, python_command, run
from tests.images import dataset_of, encoded, scene
from tests.kinds import WRITERS, open_kind, write_kind
from workers.functions.code import packed

PATIENCE = 30  # for what should happen at once

each_executor = pytest.mark.parametrize("executor", ["threads", "inline"])


def numbers(count=40):
    return Dataset.from_arrays({"id": np.arange(count)})


def threaded(data, batch_size=4, **options):
    return Loader(data, batch_size, **{"executor": "threads", "workers": 3} | options)


def assert_same_as_inline(data, batch_size, **options):
    """Returns the threads' stats."""
    options = {"shuffle": True, "seed": 5} | options
    with Loader(data, batch_size, executor="inline", **options) as inline:
        with threaded(data, batch_size, **options) as threads:
            assert digests(threads, epochs=2) == digests(inline, epochs=2) != []
        assert threads.state_dict() == inline.state_dict()
        assert threads.stats()["skipped"] == inline.stats()["skipped"]
    assert set(inline.stats()["by_worker"]) == {"trainer"}
    assert set(threads.stats()["by_worker"]) <= {"thread0", "thread1", "thread2"}
    return threads.stats()


@pytest.mark.parametrize("kind", WRITERS)
def test_threads_give_the_same_bytes_for_every_format(kind, tmp_path):
    assert_same_as_inline(open_kind(write_kind(tmp_path, kind, counts=(1, 45, 0, 7)), kind), 8)


@pytest.mark.parametrize("cache", [None, "8MiB"])
def test_threads_give_the_same_images_with_or_without_the_cache(cache):
    images = [encoded(scene(20 + n, 30, seed=n), ("JPEG", "PNG")[n % 2]) for n in range(24)]
    data = dataset_of(images, Image("data", RandomResizedCrop(12), RandomFlip()))
    with threaded(data, shuffle=True, cache=cache) as loader:
        assert digests(loader, epochs=3) == digests(Loader(data, 4, shuffle=True, workers=0), epochs=3)
        # The threads may have decoded those epochs side by side, before any image was kept.
        loader.set_epoch(50)
        assert digests(loader)
    assert any(usage["cache_hits"] for usage in loader.stats()["by_worker"].values()) == bool(cache)


@pytest.mark.parametrize("kind", ["tfrecord.gz", "parquet"])
@pytest.mark.parametrize("window", [1, 25, 70])
def test_threads_give_the_same_bytes_from_cached_shards_in_small_windows(kind, window, tmp_path):
    data = open_kind(write_kind(tmp_path, kind, counts=[20] * 10), kind)
    assert_same_as_inline(data, 8, shuffle_window=window, rank=1, world_size=2, last_batch="roll_over")


@pytest.mark.parametrize("prefetch", [None, 1])
def test_threads_skip_the_same_records(prefetch):
    images = [b"damaged" if n % 7 == 3 else encoded(scene(8, 8, seed=n)) for n in range(30)]
    stats = assert_same_as_inline(dataset_of(images, Image("data")), 6, on_error="skip", prefetch=prefetch)
    assert stats["skipped_records"] == 2 * 4


def test_threads_give_maps_the_same_rng():
    data = numbers().map(lambda record, rng: record | {"a": rng.random()})
    data = data.map_batches(lambda rows, rngs: rows | {"b": np.array([rng.integers(99) for rng in rngs])})
    assert_same_as_inline(data, 6, last_batch="roll_over")


def test_a_step_too_large_for_the_prefetch_budget_is_shared_among_the_threads(mixed):
    stats = assert_same_as_inline(mixed, 200, prefetch="4KiB")
    assert stats["pieces"]["inline"] >= 3 * stats["batches"]


def test_batches_that_are_kept_are_not_overwritten(mixed):
    with threaded(mixed, 16, prefetch="256KiB") as loader:
        kept = list(loader)
    assert list(map(digest, kept)) == digests(Loader(mixed, 16, workers=0))


@each_executor
@pytest.mark.parametrize("prefetch", [None, 1])
def test_an_error_arrives_at_its_step_and_the_loader_stays_before_it(executor, prefetch):
    data = numbers(400).map(lambda record: {"x": 1 // (int(record["id"]) not in (205, 206, 390))})
    loader, delivered = Loader(data, 4, executor=executor, workers=3, prefetch=prefetch), []
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(DataError, match=r"(?s)record 205.*ZeroDivisionError"):
            delivered.extend(batches)
        assert indices(delivered) == np.arange(204).reshape(-1, 4).tolist()
        assert loader.state_dict()["consumed"] == 204


class Watcher:
    """A map that notes its calls. Its lock can't be pickled, so all the threads call this very object."""

    def __init__(self):
        self.seen, self.threads, self.lock = set(), set(), threading.Lock()

    def __call__(self, record):
        with self.lock:
            self.seen.add(int(record["id"]))
            self.threads.add(threading.current_thread())
        return record

    def dataset(self, count):
        data = numbers(count).map(self)
        assert data.schema
        self.seen.clear()
        self.threads.clear()
        return data


def test_threads_read_ahead_and_the_state_counts_only_what_was_delivered():
    watcher = Watcher()
    with threaded(watcher.dataset(400)) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        eventually(lambda: watcher.seen >= set(range(16)))
        assert loader.state_dict()["consumed"] == 8
    assert threading.current_thread() not in watcher.threads


@pytest.mark.parametrize(
    "options", [{"executor": "inline", "workers": 3}, {"executor": "threads", "workers": 0}]
)
def test_inline_reads_in_the_calling_thread_and_not_ahead(options):
    watcher = Watcher()
    assert next(iter(Loader(watcher.dataset(400), 4, **options))).index.tolist() == [0, 1, 2, 3]
    assert (watcher.seen, watcher.threads) == ({0, 1, 2, 3}, {threading.current_thread()})


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_threads_end_with_the_loader(ending):
    before, loader = set(threading.enumerate()), threaded(numbers(4000))
    next(iter(loader))
    started = set(threading.enumerate()) - before
    assert len(started) >= 3
    if ending == "close":
        loader.close()
    else:
        del loader
    eventually(lambda: not any(thread.is_alive() for thread in started))


@each_executor
def test_a_process_never_imports_ray_and_exits_cleanly_with_a_loader_left_open(executor, tmp_path):
    script = """
        import os, sys
        from loader import Buckets, Dataset, Loader

        os.dup2(1, 2)
        data = Dataset(sys.argv[1]).filter(lambda r: r["id"] % 2).map(lambda r: r, version=1)
        loader = Loader(data, 4, shuffle=True, batching=Buckets("tokens"), executor=sys.argv[2])
        loader.load_state_dict(loader.state_dict())
        batches = loader.forever()
        print(len([next(batches) for _ in range(50)]), loader.stats()["batches"], "ray" in sys.modules)
    """
    assert run(python_command(script, write_kind(tmp_path, "parquet"), executor)) == "50 50 False\n"


def test_a_stuck_function_gives_the_timeouts_error_and_the_loop_can_go_on():
    gate = threading.Event()
    data = numbers().map(lambda record: record if record["id"] != 9 or gate.wait(PATIENCE) else None)
    gate.set()
    assert data.schema
    gate.clear()
    with threaded(data, timeout=0.5) as loader:
        batches, delivered = iter(loader), []
        with pytest.raises(WorkerError, match=r"<lambda> is still working on .*record 9.*raise timeout="):
            delivered.extend(batches)
        assert loader.state_dict()["consumed"] == 4 * len(delivered) <= 8
        gate.set()
        delivered.extend(batches)
    assert indices(delivered) == np.arange(40).reshape(-1, 4).tolist()


def test_a_class_is_made_once_in_each_thread_and_called_only_there():
    made, meeting = [], threading.Barrier(3)

    class Tag:
        def __init__(self):
            self.thread = threading.current_thread()
            made.append(self.thread)
            if self.thread is not threading.main_thread():
                meeting.wait(PATIENCE)  # so that every thread has a share

        def __call__(self, record):
            return {"is_at_home": self.thread is threading.current_thread()}

    data = numbers(96).map(Tag)
    assert data.schema
    made.clear()
    with threaded(data, 12, prefetch=1) as loader:
        assert all(batch["is_at_home"].all() for _ in range(2) for batch in loader)
    assert len(made) == len(set(made)) == 3


def test_each_thread_has_its_own_copy_of_a_function():
    class Tag:
        thread = None

        def __call__(self, record):
            self.thread = self.thread or threading.get_ident()
            return {"is_at_home": self.thread == threading.get_ident()}

    with threaded(numbers(400).map(tag := Tag())) as loader:
        assert all(batch["is_at_home"].all() for batch in loader)
    assert tag.thread is None


def test_a_function_that_cannot_be_pickled_works_as_the_refusal_to_pickle_it_advises():
    lock = threading.Lock()
    data = numbers().filter(lambda record: lock and record["id"] % 2).map(lambda r: lock and {"x": -r["id"]})
    with pytest.raises(ConfigError, match="executor='threads'"):
        pickle.dumps(data)
    assert [x for batch in threaded(data) for x in batch["x"].tolist()] == list(range(-1, -40, -2))


def seed_all():
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    random.gauss(), np.random.normal()  # each keeps a second number for its next call


def draw_from_all():
    return random.gauss(), random.random(), np.random.normal(), np.random.random(), torch.rand(1).item()


@contextmanager
def undisturbed():
    """The trainer's generators give the numbers that they would have given without the block."""
    seed_all()
    expected = draw_from_all()
    seed_all()
    yield
    assert draw_from_all() == expected


def assert_is_refused(data, library, **options):
    refusal = pytest.raises(ConfigError, match=f"global generator of {library}.*executor='ray'")
    with undisturbed(), refusal, threaded(data, **options) as loader:
        list(loader)


DRAWS = {
    "the random module": {
        "random": lambda: random.random(),
        "randint": lambda: random.randint(0, 9),
        "shuffle": lambda: random.shuffle([1, 2, 3]),
        "gauss": lambda: random.gauss(),
        "seed": lambda: random.seed(0),
        "setstate": lambda: random.setstate(random.Random(0).getstate()),
        "from random import random": lambda: imported_random(),
        "from random import shuffle": lambda: imported_shuffle([1, 2, 3]),
    },
    "NumPy": {
        "rand": lambda: np.random.rand(3),
        "normal": lambda: np.random.normal(),
        "randint": lambda: np.random.randint(9),
        "choice": lambda: np.random.choice(5, 2, replace=False),
        "shuffle": lambda: np.random.shuffle([1, 2, 3]),
        "seed": lambda: np.random.seed(0),
        "set_state": lambda: np.random.set_state(np.random.RandomState(0).get_state()),
        "from numpy.random import rand": lambda: imported_rand(),
    },
    "torch": {
        "rand": lambda: torch.rand(3),
        "randperm": lambda: torch.randperm(3),
        "uniform_": lambda: torch.empty(1).uniform_(),
        "dropout": lambda: torch.nn.Dropout()(torch.ones(3)),
        "layer": lambda: torch.nn.Linear(2, 2),
        "distribution": lambda: torch.distributions.Beta(1.0, 2.0).sample(),
        "manual_seed": lambda: torch.manual_seed(0),
        "set_rng_state": lambda: torch.set_rng_state(torch.Generator().get_state()),
        "from torch import rand": lambda: imported_torch_rand(1),
    },
}
USUAL_DRAWS = {library: next(iter(draws.values())) for library, draws in DRAWS.items()}

each_library = pytest.mark.parametrize(("library", "draw"), USUAL_DRAWS.items(), ids=list(USUAL_DRAWS))


def drawing(draw, at=None):
    def augment(record):
        if at in (None, record["id"]):
            draw()
        return record

    return augment


@pytest.mark.parametrize(("library", "name"), [(each, name) for each in DRAWS for name in DRAWS[each]])
def test_a_map_that_uses_a_global_generator_is_refused(library, name):
    assert_is_refused(numbers().map(drawing(DRAWS[library][name])), library)


@each_library
def test_a_draw_for_one_late_record_is_refused_when_it_comes(library, draw):
    data, delivered = numbers(200).map(drawing(draw, at=197)), []
    with undisturbed(), pytest.raises(ConfigError, match=f"augment uses .* {library}"):
        delivered.extend(threaded(data))
    assert delivered and indices(delivered) == np.arange(196).reshape(-1, 4).tolist()[: len(delivered)]


@each_library
@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_function_cannot_catch_its_refusal(library, draw, caught):
    def careful(record):
        for _ in range(2):
            with suppress(caught):
                draw()
        return record

    assert_is_refused(numbers().map(careful), library)


@each_library
def test_a_draw_in_a_classs_init_is_refused(library, draw):
    class Augment:
        def __init__(self):
            draw()

        def __call__(self, record):
            return record

    assert_is_refused(numbers().map(Augment), library)


@each_library
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_draw_in_a_filter_is_refused(library, draw, on_error):
    assert_is_refused(numbers().filter(drawing(draw), on_error=on_error), library)


@each_library
def test_a_draw_in_map_batches_is_refused(library, draw):
    assert_is_refused(numbers().map_batches(lambda rows: (draw(), rows)[1]), library)


@each_library
def test_a_refusal_is_not_skipped_as_a_bad_record(library, draw):
    assert_is_refused(numbers(200).map(drawing(draw, at=197)), library, on_error="skip")


@each_library
def test_a_map_that_has_run_inline_is_still_refused(library, draw):
    data = numbers().map(drawing(draw))
    with undisturbed():
        assert len(list(Loader(data, 4, workers=0))) == 10
    assert_is_refused(data, library)


def test_the_refusals_example_works():
    with pytest.raises(ConfigError) as refusal:
        list(threaded(numbers().map(lambda record: {"x": random.random()})))
    data = numbers().map(eval(str(refusal.value).partition("as in ")[2].rstrip(".")))
    assert_same_as_inline(data, 4)
    assert len({x for batch in threaded(data) for x in batch["x"].tolist()}) == 40


def with_own_generators(record, rng):
    seed = int(rng.integers(2**31))
    generator = torch.Generator().manual_seed(seed)
    values = [
        random.Random(seed).gauss(),
        np.random.RandomState(seed).rand(),
        np.random.default_rng(seed).random(),
        torch.rand(1, generator=generator).item(),
        torch.empty(1).normal_(generator=generator).item(),
        torch.nn.Dropout().eval()(torch.ones(1)).item(),
    ]
    return {"x": np.array(values)}


def test_a_function_with_generators_of_its_own_is_not_refused():
    with undisturbed():
        assert_same_as_inline(numbers(12).map(with_own_generators), 4)


def test_a_function_that_only_looks_at_the_global_generators_is_not_refused():
    look = drawing(lambda: (random.getstate(), torch.get_rng_state()))
    with undisturbed():
        assert_same_as_inline(numbers(12).map(look), 4)


def test_a_trainer_that_draws_while_a_function_runs_is_neither_refused_nor_disturbed():
    is_running, has_drawn = threading.Event(), threading.Event()

    def wait_for_the_trainer(record):
        if record["id"] == 9:
            is_running.set()
            assert has_drawn.wait(PATIENCE)
        return record

    has_drawn.set()
    data = numbers(400).map(wait_for_the_trainer)
    assert data.schema
    is_running.clear(), has_drawn.clear()
    seed_all()
    expected = [draw_from_all() for _ in range(100)]
    seed_all()
    with threaded(data) as loader:
        batches = iter(loader)
        next(batches)
        assert is_running.wait(PATIENCE)
        found = [draw_from_all()]
        has_drawn.set()
        found += [draw_from_all() for _ in batches]
    assert found == expected


def test_the_trainer_can_seed_save_and_restore_its_generators_beside_threads():
    with threaded(numbers(400).map(lambda record: record)) as loader:
        for _ in itertools.islice(loader, 3):
            with undisturbed():
                saved = pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state()))
                draw_from_all()
                states = pickle.loads(saved)
                random.setstate(states[0]), np.random.set_state(states[1]), torch.set_rng_state(states[2])


@pytest.mark.parametrize("executor", ["thread", "Threads", "", None, 2])
def test_an_unknown_executor_is_refused_with_the_choices(executor):
    with pytest.raises(ConfigError, match=r"executor is .*threads"):
        Loader(numbers(), 4, executor=executor)


@each_executor
def test_a_service_needs_the_ray_executor(executor):
    with pytest.raises(ConfigError, match=f"executor is '{executor}', but a service"):
        Loader(numbers(), 4, executor=executor, service="shared")


def worker_names(loader):
    with loader:
        next(iter(loader))
        return loader.stats()["worker_names"]


def test_a_config_chooses_the_executor(tmp_path):
    folder, config = write_kind(tmp_path / "data", "jsonl"), tmp_path / "train.yaml"
    config.write_text(f"dataset:\n  files: {folder}\nbatch_size: 4\nexecutor: threads\nworkers: 2\n")
    assert worker_names(Loader.from_config(config)) == ["thread0", "thread1"]
    assert worker_names(Loader.from_config(config, executor="inline")) == []
    config.write_text(config.read_text().replace("threads", "thread"))
    with pytest.raises(ConfigError, match=r"executor.*threads"):
        Loader.from_config(config)


def test_a_running_loader_keeps_its_executor_when_it_is_pickled_or_split():
    with threaded(numbers(), workers=2) as loader:
        list(itertools.islice(loader, 2))
        for other in (pickle.loads(pickle.dumps(loader)), *loader.split(2)):
            assert worker_names(other) == ["thread0", "thread1"]


def test_a_slow_map_on_many_workers_is_never_asked_for_a_long_chunk(monkeypatch):
    sizes, submit = [], ThreadExecutor.submit

    def noting(self, tree, request, *rest):
        sizes.append(len(request.records))
        return submit(self, tree, request, *rest)

    data = Dataset.from_arrays({"x": np.arange(100_000)}).map(lambda record: time.sleep(0.05) or record)
    with Loader(data, 2, executor="threads", workers=8) as loader:
        loader.describe()
        monkeypatch.setattr(ThreadExecutor, "submit", noting)
        assert [batch["x"][0] for batch in itertools.islice(loader, 20)] == list(range(0, 40, 2))
    assert len(sizes) > 8 and max(sizes) <= 5


def test_threads_that_copy_a_function_invalidate_the_import_caches_one_at_a_time(monkeypatch):
    inside, seen = set(), []

    class Finder:
        def find_spec(self, *_):
            return None

        def invalidate_caches(self):
            inside.add(threading.get_ident())
            time.sleep(0.05)
            seen.append(len(inside))
            inside.remove(threading.get_ident())

    code = packed(lambda record: record)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: code.snapshot().function(n), range(4))) == [0, 1, 2, 3]
    assert seen == [1] * 4
