import json
import os
import threading

import numpy as np
import pytest

from loader import Buckets, ConfigError, DataError, Dataset, Image, Loader, Packed, StateError, TokenBudget
from loader.datasets import scan_cache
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


class Tokenizer:
    def __init__(self, extra=0):
        self.calls, self.extra = 0, extra

    def __call__(self, record):
        self.calls += 1
        return {"tokens": [1] * (len(record["text"].split()) + self.extra * (record["id"] == 50))}


def tokenized(path, tokenizer, version="1", **options):
    return Loader(
        Dataset(path).map(tokenizer, version=version), 8, **{"batching": BUDGET, "workers": 0} | options
    )


def calls_to_plan(path, **options):
    loader = tokenized(path, tokenizer := Tokenizer(), **options)
    loader.describe()
    before = tokenizer.calls
    len(loader)
    return tokenizer.calls - before


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if not kind.endswith(("npy", "ubyte.gz"))])
def test_lengths_are_gathered_from_every_format(tmp_path, kind):
    data = open_kind(write_kind(tmp_path / "data", kind), kind)
    batches = list(Loader(data, 16, shuffle=True, shuffle_window=50, batching=BUDGET, workers=0))
    for batch in batches:
        assert_holds_its_records(batch)
    assert sum(batch.global_tokens for batch in batches) == sum(len(tokens_of(i)) for i in range(TOTAL))


def test_lengths_are_gathered_once_for_each_version_and_edition_of_the_files(texts, cache):
    assert calls_to_plan(texts) == 200
    assert calls_to_plan(texts, batching=Packed("tokens", 64), shuffle=True) == 0
    assert calls_to_plan(texts, version=2) == 200
    os.utime(texts, (1, 1))
    assert calls_to_plan(texts) == 200
    for entry in cache.glob("*/*[0-9a-f]"):
        entry.write_bytes(entry.read_bytes()[:-1] + b"\x07")
    assert [calls_to_plan(texts), calls_to_plan(texts)] == [200, 0]


def test_a_cache_that_cannot_be_written_only_costs_time(texts, cache):
    cache.parent.mkdir()
    cache.touch()
    assert [calls_to_plan(texts), calls_to_plan(texts)] == [200, 200]


def test_lengths_from_a_map_need_its_version(texts):
    with pytest.raises(ConfigError, match="version="):
        len(tokenized(texts, Tokenizer(), version=None))


def test_a_length_that_later_differs_raises_and_is_not_skipped(texts):
    len(tokenized(texts, Tokenizer()))
    with pytest.raises(DataError, match=r"texts.jsonl, record 50, .*has 17 items, but had 16 .*new version="):
        list(tokenized(texts, Tokenizer(extra=1), on_error="skip"))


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
    both = [Tokenizer(), Tokenizer()]
    sources = [Dataset(texts).map(tokenizer, version=n) for n, tokenizer in enumerate(both)]
    len(Loader(sources[0], 8, batching=BUDGET, workers=0))
    mix = Dataset.mix(sources, [1, 2])
    assert list(mix.schema) == ["tokens"]
    before = [each.calls for each in both]
    len(Loader(mix, 8, batching=BUDGET, workers=0))
    assert [each.calls - calls for each, calls in zip(both, before, strict=True)] == [0, 200]


def test_ranks_that_share_a_cache_divide_the_work(tmp_path):
    files = [write_tfrecord(tmp_path / f"{n}.tfrecord", [example(id=[n])] * 2) for n in range(200)]
    calls, steps = [], []

    def tokenize(record):
        calls.append(record["id"])
        return {"tokens": [1] * (record["id"] % 9)}

    data = Dataset(files).map(tokenize, version=1)
    assert list(data.schema) == ["tokens"]
    calls.clear()
    ranks = [
        threading.Thread(target=lambda: steps.append(len(Loader(data, 8, batching=BUDGET, workers=0))))
        for _ in range(3)
    ]
    for method in ("start", "join"):
        for rank in ranks:
            getattr(rank, method)()
    assert (len(calls), len(steps), len(set(steps))) == (400, 3, 1)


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
