import functools
import json
import os
import random
import sys
import threading
from argparse import Namespace
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from loader import Buckets, ConfigError, DataError, Dataset, Image, Loader, Packed, StateError, TokenBudget
from loader.datasets import scan, scan_cache
from loader.datasets.scan_keys import Keys, cache_keys
from tests.helpers import python_command, run
from tests.kinds import TOTAL, WRITERS, assert_holds_its_records, open_kind, tokens_of, write_kind
from tests.writers import example, write_tfrecord

BUDGET = TokenBudget("tokens", 64)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "lengths-v1"


@pytest.fixture
def texts(tmp_path):
    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": "ab " * (i % 17), "id": i}) + "\n" for i in range(200)))
    return path


def note(log, record):
    """In a file, since the function that runs is a copy."""
    with open(log, "a") as file:
        print(record["id"], file=file)


def noted(log):
    """The ids since the last look."""
    ids = Counter(map(int, log.read_text().split()))
    log.write_text("")
    return ids


class Tokenizer:
    def __init__(self, extra=0, log=Path(os.devnull)):
        self.extra, self.log = extra, log

    def __call__(self, record):
        note(self.log, record)
        return {"tokens": [1] * (len(record["text"].split()) + self.extra * (record["id"] == 50))}


def tokenized(path, tokenizer, version="1", **options):
    return Loader(
        Dataset(path).map(tokenizer, version=version), 8, **{"batching": BUDGET, "workers": 0} | options
    )


def scanned_to_plan(path, **options):
    loader = tokenized(path, Tokenizer(log=(log := path.with_name("log"))), **options)
    loader.describe()
    noted(log)
    len(loader)
    return len(noted(log))


@pytest.mark.parametrize(
    "kind", [kind for kind in WRITERS if not kind.endswith(("npy", "ubyte.gz", "csv", "tsv.gz"))]
)
def test_lengths_are_gathered_from_every_format(tmp_path, kind):
    data = open_kind(write_kind(tmp_path / "data", kind), kind)
    batches = list(Loader(data, 16, shuffle=True, shuffle_window=50, batching=BUDGET, workers=0))
    for batch in batches:
        assert_holds_its_records(batch)
    assert sum(batch.global_tokens for batch in batches) == sum(len(tokens_of(i)) for i in range(TOTAL))


def test_lengths_are_gathered_once_for_each_version_and_edition_of_the_files(texts, cache):
    assert scanned_to_plan(texts) == 200
    assert scanned_to_plan(texts, batching=Packed("tokens", 64), shuffle=True) == 0
    assert scanned_to_plan(texts, version=2) == 200
    os.utime(texts, (1, 1))
    assert scanned_to_plan(texts) == 200
    for entry in cache.parent.glob("lengths-*/*/*[0-9a-f]"):
        entry.write_bytes(entry.read_bytes()[:-1] + b"\x07")
    assert [scanned_to_plan(texts), scanned_to_plan(texts)] == [200, 0]


def test_a_cache_that_cannot_be_written_only_costs_time(texts, cache):
    cache.parent.mkdir()
    cache.touch()
    cache.with_name("lengths-v2").touch()
    assert [scanned_to_plan(texts), scanned_to_plan(texts)] == [200, 200]


def test_lengths_from_a_map_need_its_version(texts):
    with pytest.raises(ConfigError, match="version="):
        len(tokenized(texts, Tokenizer(), version=None))


def test_a_length_that_later_differs_raises_and_is_not_skipped(texts):
    def tokenize(record):
        return Tokenizer(extra=texts.with_name("more").exists())(record)

    len(tokenized(texts, tokenize))
    texts.with_name("more").touch()
    with pytest.raises(DataError, match=r"texts.jsonl, record 50, .*has 17 items, but had 16 .*new version="):
        list(tokenized(texts, tokenize, on_error="skip"))
    assert len(list(tokenized(texts, tokenize, version="2"))) > 0


def lengths_of(loader):
    pairs = (zip(batch.index[batch.mask], batch.lengths["tokens"], strict=False) for batch in loader)
    return [int(length) for _, length in sorted(pair for each in pairs for pair in each)]


def lengthened(record, extra):
    return Tokenizer(extra)(record)


class Table:
    """Its settings are out of sight, as those of a compiled tokenizer are."""

    __slots__ = ("width",)

    def __init__(self, width):
        self.width = width


RARELY_DIFFERENT = {
    "code": lambda n: [lambda record: Tokenizer(0)(record), lambda record: Tokenizer(1)(record)][n],
    "closure": lambda n: lambda record: Tokenizer(n)(record),
    "default": lambda n: lambda record, extra=n: Tokenizer(extra)(record),
    "attribute": Tokenizer,
    "method": lambda n: Tokenizer(n).__call__,
    "partial": lambda n: functools.partial(lengthened, extra=n),
    "options": lambda n: (lambda options: lambda record: lengthened(record, options.more))(Namespace(more=n)),
    "key": lambda n: (lambda options: lambda record: lengthened(record, options["more"]))({"more": n}),
}


@pytest.mark.parametrize("make", RARELY_DIFFERENT.values(), ids=RARELY_DIFFERENT)
def test_different_maps_with_one_version_have_their_own_lengths(texts, make):
    for extra in (0, 1, 0):
        assert lengths_of(tokenized(texts, make(extra))) == [i % 17 + extra * (i == 50) for i in range(200)]


def test_maps_that_differ_only_in_their_results_have_their_own_lengths(texts):
    for table in (Table(2), Table(3)):
        loader = tokenized(texts, lambda record, table=table: {"tokens": [1] * table.width})
        assert lengths_of(loader) == [table.width] * 200


def test_lengths_outlast_edits_and_options_that_the_map_does_not_use(texts, cache, tmp_path):
    script = """
import argparse, sys
from loader import Dataset, Loader, TokenBudget
options = argparse.Namespace(most=9, rank=sys.argv[2])
class Tokenize:
    def __call__(self, record):
        return {"tokens": [1 for word in record["text"].split() if word in {"ab", "c", "d"}][: options.most]}
len(Loader(Dataset(sys.argv[1]).map(Tokenize, version=1), 8, batching=TokenBudget("tokens", 64), workers=0))
"""
    for rank in range(2):
        (path := tmp_path / f"train{rank}.py").write_text("\n" * rank + script)
        run([sys.executable, path, texts, str(rank)], PYTHONHASHSEED=rank)
    assert len(list(cache.iterdir())) == 1


def test_an_earlier_releases_lengths_are_used_only_if_they_are_this_maps(texts, cache):
    def cut_to(most):
        return lambda record: {"tokens": [1] * min(record["id"], most)}

    options = {"batching": TokenBudget("tokens", 256)}
    with mock.patch.object(scan, "cache_keys", lambda op: Keys(cache_keys(op).former, None)):
        len(tokenized(texts, cut_to(199), **options))
    assert lengths_of(tokenized(texts, cut_to(199), **options)) == list(range(200))
    assert len(list(cache.iterdir())) == 1
    assert lengths_of(tokenized(texts, cut_to(198), **options)) == [*range(199), 198]


@pytest.mark.parametrize("batching", [Buckets("tokens"), BUDGET, Packed("tokens", 64)])
@pytest.mark.parametrize(
    "tokenize",
    [
        lambda record, rng: {"tokens": [1] * rng.integers(1, 9)},
        lambda record: {"tokens": [1] * (2 + (random.random() < 0.05))},
    ],
)
def test_a_random_length_is_refused_before_the_first_batch(texts, batching, tokenize):
    for _ in range(2):
        with pytest.raises(DataError, match=r"texts.jsonl, record .* with some random draws"):
            next(iter(tokenized(texts, tokenize, batching=batching)))
    assert len(list(tokenized(texts, tokenize, batching=None))) == 25


def test_random_values_of_a_steady_length_are_batched(texts):
    loader = tokenized(texts, lambda record, rng: {"tokens": rng.integers(9, size=record["id"] % 5).tolist()})
    assert lengths_of(loader) == lengths_of(loader) == [i % 5 for i in range(200)]


def flaky(flag, record):
    if record["id"] % 20 == 7 and flag.exists():
        raise OSError("the disk is away")
    return {"tokens": [1] * 3}


@pytest.mark.filterwarnings("ignore:filter left out")
def test_a_failure_that_passes_is_not_remembered(texts):
    (flag := texts.with_name("down")).touch()

    def counts():
        data = Dataset(texts).filter(lambda record: flaky(flag, record), version=1, on_error="skip")
        loader = tokenized(texts, lambda record: flaky(flag, record), on_error="skip")
        return len(data), sum(batch.global_tokens for batch in loader)

    assert counts() == counts() == (190, 570)
    flag.unlink()
    assert counts() == counts() == (200, 600)


@pytest.mark.parametrize("batching", [BUDGET, Packed("tokens", 64)])
def test_a_mix_too_uneven_to_plan_is_refused(batching):
    sources = [Dataset.from_arrays({"tokens": [[n], [n, n]]}) for n in range(2)]
    options = {"batching": batching, "workers": 0}
    with pytest.raises(ConfigError, match=r"2,000,000,002 rows, made of only 4 .*first_exhausted"):
        len(Loader(Dataset.mix(sources, [1, 1e-9], until="all_exhausted"), 2, **options))
    assert len(Loader(Dataset.mix(sources, [1, 1e-9]), 2, **options)) > 0


@pytest.mark.parametrize("batching", [BUDGET, None])
def test_a_state_holds_the_version(texts, batching):
    loader = tokenized(texts, Tokenizer(), batching=batching)
    next(iter(loader))
    with pytest.raises(StateError, match="map_versions='1', but this loader has map_versions='2'"):
        tokenized(texts, Tokenizer(), version="2", batching=batching).load_state_dict(loader.state_dict())


def test_a_state_at_the_start_needs_no_lengths_and_stays_small(texts, cache):
    loader = tokenized(texts, Tokenizer(), version="é" * 999, batching=Buckets("tokens", range(1, 999)))
    loader.load_state_dict(loader.state_dict())
    assert len(json.dumps(loader.state_dict())) < 600
    assert not cache.exists()


def test_only_the_field_that_is_measured_is_read(tmp_path):
    path = write_tfrecord(
        tmp_path / "data", [example(tokens=[1] * n, image=[b"no image"]) for n in (40, 3, 30)]
    )
    data = Dataset(path, fields={"tokens": "tokens", "image": Image()})
    other = Dataset.from_arrays({"id": [1, 2, 3]}).map(lambda record: record)
    for each in (data, Dataset.zip(data, other), Dataset.concat(data.select([0, 1]), data.select([2]))):
        assert len(Loader(each, 8, batching=BUDGET, workers=0)) == 2


def test_a_mix_uses_the_lengths_that_its_sources_have(texts):
    logs = [texts.with_name(name) for name in "ab"]
    sources = [Dataset(texts).map(Tokenizer(log=log), version=n) for n, log in enumerate(logs)]
    len(Loader(sources[0], 8, batching=BUDGET, workers=0))
    mix = Dataset.mix(sources, [1, 2])
    assert list(mix.schema) == ["tokens"]
    assert all(map(noted, logs))
    len(Loader(mix, 8, batching=BUDGET, workers=0))
    assert [len(noted(log)) for log in logs] == [0, 200]


def test_ranks_that_share_a_cache_divide_the_work(tmp_path):
    files = [write_tfrecord(tmp_path / f"{n}.tfrecord", [example(id=[n])] * 2) for n in range(200)]
    log, steps = tmp_path / "log", []

    def tokenize(record):
        note(log, record)
        return {"tokens": [1] * (record["id"] % 9)}

    data = Dataset(files).map(tokenize, version=1)
    assert list(data.schema) == ["tokens"]
    sampled = noted(log)
    ranks = [
        threading.Thread(target=lambda: steps.append(len(Loader(data, 8, batching=BUDGET, workers=0))))
        for _ in range(3)
    ]
    for method in ("start", "join"):
        for rank in ranks:
            getattr(rank, method)()
    calls = noted(log)
    assert {calls[number] for number in range(200) if number not in sampled} == {2}
    assert (len(steps), len(set(steps))) == (3, 1)


def test_work_that_another_process_has_stalled_on_is_taken_over(cache):
    with (
        scan_cache.Entry("key", np.arange(3)) as stalled,
        scan_cache.Entry("key", np.arange(3)) as waiting,
    ):
        assert stalled.claim()
        assert not waiting.claim()
        os.utime(next(cache.glob("key/*.lock")), (1, 1))
        assert waiting.claim()


def test_the_cache_keeps_its_format_and_is_found_by_another_process(texts, cache):
    script = """
        import sys
        from loader import Buckets, Dataset, Loader
        data = Dataset.from_arrays({"x": [[1], [2, 3, 4], []]})
        print(Loader(data, 2, batching=Buckets("x"), workers=0).default_bucket_key)
    """
    assert run(python_command(script)) == run(python_command(script)) == "3\n"
    (entry,) = (path for path in cache.glob("*/*") if not path.suffix)
    assert (str(entry.relative_to(cache)), entry.read_bytes()) == (
        "6a8fff58bc06be2fbf7d50201ed80711/0-3-e48f1b5e",
        b"SLCOUNT1\x01\x00\x00\x00\x9d\x99\xc2\xf1\x01\x03\x00",
    )
