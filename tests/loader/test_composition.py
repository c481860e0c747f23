"""Ops, batching, ranks and resumes, composed at random and compared with plain lists.

To add an op, write a function that applies it to both halves of a `Case`, and give it a line in `OPS`.
"""

import functools
import itertools
import json
import pickle
import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest

from loader import Audio, Buckets, Dataset, Field, File, Image, Loader, Packed, RandomFlip, TokenBudget, Video
from tests.images import encoded
from tests.kinds import WRITERS, open_kind, tokens_of
from tests.loader.model import Model
from tests.media import frames_of, sound_file, video_file

SEEDS = range(2)  # raise this for a longer search
EPOCHS = 2
MOST_RECORDS = 150
LONGEST = 22  # of `tokens_of`

TOKENS = {"tokens": Field(dtype="int64", shape=(None,))}
ARRAY_KINDS = ("npy", "f.npy", "ubyte.gz", "csv", "tsv.gz")
RECORD_KINDS = [kind for kind in WRITERS if kind not in ARRAY_KINDS]
FILE_BOUNDS = (0, 1, 44, 44, 50)

pytestmark = pytest.mark.filterwarnings("ignore:.*leaves no records")


class Record(NamedTuple):
    values: dict
    source: int | None = None  # as `batch.source` has it
    path: tuple = ()  # its source's number in each mix, from the outermost


class Mixing(NamedTuple):
    weights: list
    until: str
    inner: list  # for each source, its own `Mixing` or None


@dataclass(frozen=True)
class Case:
    """A dataset, and the list that it should equal."""

    data: Dataset
    records: list
    mixing: Mixing | None = None
    recipe: str = ""
    times: list | None = None  # of a sample: how often an epoch has each record

    def part(self, data, numbers):
        return replace(self, data=data, records=[self.records[number] for number in numbers])

    def changed(self, data, change):
        return replace(self, data=data, records=[r._replace(values=change(r.values)) for r in self.records])

    @property
    def fields(self):
        return set(self.records[0].values)

    @property
    def quotas(self):
        """How many records each source gives in an epoch, by its path."""
        shares = shares_of(self.mixing, [record.path for record in self.records])
        return {path: max(round(share), 1) for path, share in shares.items() if share}


def shares_of(mixing, paths):
    if mixing is None:
        return {(): Fraction(len(paths))}
    inner = [shares_of(each, [p[1:] for p in paths if p[0] == n]) for n, each in enumerate(mixing.inner)]
    sizes = [sum(shares.values()) for shares in inner]
    ends = {n: sizes[n] / weight for n, weight in enumerate(mixing.weights) if weight and sizes[n]}
    end = {"first_exhausted": min, "all_exhausted": max}[mixing.until](ends.values(), default=0)
    return {
        (n, *path): share / sizes[n] * end * mixing.weights[n]
        for n in ends
        for path, share in inner[n].items()
    }


class Draw(random.Random):
    """Random choices, and random cases for an op to work on."""

    def __init__(self, seed, folder):
        super().__init__(seed)
        self.folder = folder
        self._stack = []  # for each op under way, the recipes of the cases that it has drawn

    def case(self, name=None, may_mix=True):
        while True:
            is_deep = len(self._stack) >= self.choice((1, 2, 3, 3))
            chosen = name or self.choice(
                [n for n in (LEAVES if is_deep else OPS) if may_mix or n not in MIXES]
            )
            self._stack.append([])
            case = (OPS | OUTERMOST)[chosen](self)
            recipe = f"{chosen}({', '.join(self._stack.pop())})"
            if 0 < sum(case.quotas.values()) <= MOST_RECORDS and (may_mix or not case.mixing):
                for drawn in self._stack[-1:]:
                    drawn.append(recipe)
                return replace(case, recipe=recipe)

    def unmixed(self):
        return self.case(may_mix=False)

    def numbers(self, below, count):
        return self.choices(range(below), k=count)

    def files(self, kind):
        """A dataset and its ids, which no other kind has."""
        first, folder = 100 * list(WRITERS).index(kind), self.folder / kind
        if not folder.exists():
            folder.mkdir()
            for part, (start, stop) in enumerate(itertools.pairwise(FILE_BOUNDS)):
                (folder / f"part-{part}.{kind}").write_bytes(
                    WRITERS[kind](range(first + start, first + stop))
                )
        return open_kind(folder, kind), range(first, first + FILE_BOUNDS[-1])


def records_of(ids):
    return [Record({"id": i, "tokens": tokens_of(i)}) for i in ids]


def files(draw):
    data, ids = draw.files(draw.choice(RECORD_KINDS))
    return Case(data, records_of(ids))


def from_arrays(draw):
    ids = draw.sample(range(5000, 9000), draw.choice((1, 2, 7, 30)))
    arrays = {"id": np.array(ids), "tokens": [np.array(tokens_of(i), np.int64) for i in ids]}
    return Case(Dataset.from_arrays(arrays, fields={"id": "id"} | TOKENS), records_of(ids))


def from_indexable(draw):
    ids = draw.sample(range(5000, 9000), draw.choice((1, 2, 7, 30)))
    items = [{"id": np.int64(i), "tokens": np.array(tokens_of(i), np.int64)} for i in ids]
    return Case(Dataset.from_indexable(items, version=1, fields=TOKENS), records_of(ids))


def sample(draw):
    """With whole shares, so that every epoch has the same records."""
    case = draw.unmixed()
    times = [1 + draw.randrange(3), *draw.numbers(3, len(case.records) - 1)]
    return replace(case, data=case.data.sample([n / 7 for n in times], sum(times)), times=times)


def select(draw, case=None):
    case = case or draw.unmixed()
    count = len(case.records)
    given = draw.choice(
        [
            slice(draw.randrange(count), None, draw.choice((1, 2, -1))),
            [number - count for number in draw.numbers(2 * count, draw.randint(1, 40))],
            [number == 0 or draw.random() < 0.6 for number in range(count)],
        ]
    )
    return case.part(case.data.select(given), np.arange(count)[given])


def split(draw, case=None):
    case = case or draw.case()
    sizes = draw.choice([[0.5, 0.5], [0.2, None, 0.3], [None, len(case.records) // 3]])
    seed, part = draw.randrange(9), draw.randrange(len(sizes))
    chosen = [[int(r["data"]) for r in each] for each in numbers_like(case).split(sizes, seed=seed)]
    assert sorted(itertools.chain(*chosen)) == list(range(len(case.records)))
    return case.part(case.data.split(sizes, seed=seed)[part], chosen[part])


def numbers_like(case):
    """The record numbers, in sources of the same sizes. A split depends on nothing else."""

    def paths(mixing):
        return [(n, *path) for n, each in enumerate(mixing.inner) for path in paths(each)] if mixing else [()]

    groups = [[n for n, r in enumerate(case.records) if r.path == path] for path in paths(case.mixing)]
    sources = [Dataset.from_arrays(np.array(group, np.int64)) for group in groups]
    return Dataset.mix(sources, list(map(len, groups))) if case.mixing else sources[0]


def filter_(draw, case=None):
    case, step = case or draw.case(), draw.randint(2, 4)
    options = draw.choice([{}, {"fields": ["id"]}, {"fields": "id", "version": 1}])
    data = case.data.filter(lambda record: record["id"] % step, **options)
    return case.part(data, [n for n, record in enumerate(case.records) if record.values["id"] % step])


def map_(draw, case=None):
    case, cut = case or draw.case(), draw.randrange(3)

    def change(record):
        return record | {"id": record["id"] + 10_001, "tokens": record["tokens"][cut:][::-1]}

    return case.changed(
        case.data.map(change, fields=TOKENS, version=f"cut {cut}", concurrency=1 + cut), change
    )


def map_batches(draw):
    case = draw.case()
    data = case.data.map_batches(
        lambda rows: rows | {"twice": 2 * rows["id"]}, fields=TOKENS, version="twice"
    )
    return case.changed(data, lambda values: values | {"twice": 2 * values["id"]})


def zipped(case, other, values):
    name = f"field{len(case.fields)}"
    records = [Record(r.values | {name: value}) for r, value in zip(case.records, values, strict=True)]
    return Case(Dataset.zip(case.data, **{name: other}), records)


def zip_(draw):
    case, (rows, ids) = draw.unmixed(), draw.files(draw.choice(ARRAY_KINDS))
    numbers = draw.numbers(len(ids), len(case.records))
    return zipped(case, rows.select(numbers), [[ids[n], ids[n] + 1, ids[n] + 2] for n in numbers])


def image(draw):
    case = draw.unmixed()
    pixels = [np.full((2, 3, 3), shade, np.uint8) for shade in draw.numbers(256, len(case.records))]
    stored = {"png": [encoded(each, "PNG") for each in pixels]}
    images = Dataset.from_arrays(stored, fields={"image": Image("png", RandomFlip())})
    return zipped(case, images, [each.tolist() for each in pixels])


def from_files(draw):
    case = draw.unmixed()
    numbers = draw.numbers(9, len(case.records))
    for number in numbers:
        (draw.folder / f"whole-{number}").write_bytes(bytes([number]))
    whole = Dataset.from_files([draw.folder / f"whole-{number}" for number in numbers])
    return zipped(case, whole.map(lambda record: {"first": record["data"][0]}, version=1), numbers)


def decode(draw):
    """Of files that the records' ids name."""
    case = draw.case()
    name = f"field{len(case.fields)}"

    def change(values):
        pixels = np.full((2, 3, 3), values["id"] % 256, np.uint8)
        (draw.folder / f"{values['id']}.png").write_bytes(encoded(pixels, "PNG"))
        return values | {name: pixels.tolist()}

    image = Image(File("id", draw.folder, suffix=".png"), RandomFlip())
    return case.changed(case.data.decode(**{name: image}), change)


def partitioned(draw):
    """Less one partition, which a filter leaves out."""
    if not (root := draw.folder / "partitioned").exists():
        for i in range(9_100, 9_109):
            (root / f"id={i}").mkdir(parents=True)
            (root / f"id={i}/part.jsonl").write_text(json.dumps({"tokens": tokens_of(i)}))
    gone = 9_100 + draw.randrange(9)
    data = Dataset(root, fields={"id": "id"} | TOKENS).filter(
        lambda record: record["id"] != gone, fields="id"
    )
    return Case(data, records_of(i for i in range(9_100, 9_109) if i != gone))


def media(draw):
    """Sounds and clips that are alike throughout, so that where they are cut doesn't matter."""
    case = draw.unmixed()
    shades, name = draw.numbers(3, len(case.records)), draw.choice(("audio", "video"))
    if name == "audio":
        files = [sound_file(np.full(900, shade / 4)) for shade in range(3)]
        codec, values = Audio(crop=0.0005), [[shade / 4] * 8 for shade in shades]
    else:
        files = [
            video_file(9, size=(2, 2), scene=lambda *_, n=n: np.full((2, 2, 3), 90 * n, np.uint8), qp="0")
            for n in range(3)
        ]
        codec, values = (
            Video(None, RandomFlip(), frames=2),
            [frames_of(files[n])[:2].tolist() for n in shades],
        )
    return zipped(case, Dataset.from_arrays({name: [files[n] for n in shades]}, fields={name: codec}), values)


def alike(cases):
    """With the same fields, as the members of a concatenation or mix need."""

    def trim(record):
        return {"id": record["id"], "tokens": record["tokens"]}

    return [
        case.changed(case.data.map(trim, fields=TOKENS, version="trim"), trim)
        if len(case.fields) > 2
        else case
        for case in cases
    ]


def subsets(draw):
    case = draw.unmixed()
    parts = (draw.choice((select, split, filter_))(draw, case) for _ in range(draw.randint(1, 3)))
    return [select(draw, case), *(part for part in parts if part.records)]


def concat(draw, cases=None):
    cases = cases or alike([draw.unmixed() for _ in range(draw.randint(1, 3))])
    records = [record._replace(source=n) for n, case in enumerate(cases) for record in case.records]
    return Case(Dataset.concat(*(case.data for case in cases)), records)


def mix(draw, cases=None):
    cases = cases or alike([draw.case() for _ in range(draw.randint(1, 3))])
    weights = draw.sample([draw.randint(1, 3), *draw.numbers(4, len(cases) - 1)], len(cases))
    mixing = Mixing(weights, draw.choice(("first_exhausted", "all_exhausted")), [c.mixing for c in cases])
    records = [Record(r.values, n, (n, *r.path)) for n, case in enumerate(cases) for r in case.records]
    return Case(Dataset.mix([case.data for case in cases], weights, until=mixing.until), records, mixing)


def cached(draw):
    case = draw.case(draw.choice(("files", "from_arrays", "from_indexable", "partitioned")))
    case = draw.choice(
        (lambda draw, case: case, map_, select, filter_, lambda draw, case: mix(draw, [case]))
    )(draw, case)
    return replace(case, data=case.data.cache())


def pickled(draw):
    case = draw.case()
    draw.choice((repr, len, lambda data: data[0]))(case.data)
    return replace(case, data=pickle.loads(pickle.dumps(case.data)))


LEAVES = {
    "files": files,
    "from_arrays": from_arrays,
    "from_indexable": from_indexable,
    "partitioned": partitioned,
}
MIXES = {
    "mix": mix,
    "mix of subsets": lambda draw: mix(draw, subsets(draw)),
    "mix of mixes": lambda draw: mix(draw, alike(draw.sample([draw.case("mix"), draw.case()], 2))),
    "filter of a mix": lambda draw: filter_(draw, draw.case(draw.choice(("mix", "mix of mixes")))),
    "split of a mix": lambda draw: split(draw, draw.case(draw.choice(("mix", "mix of mixes")))),
}
OPS = {
    **LEAVES,
    "select": select,
    "split": split,
    "filter": filter_,
    "map": map_,
    "map_batches": map_batches,
    "zip": zip_,
    "image": image,
    "from_files": from_files,
    "decode": decode,
    "media": media,
    "concat": concat,
    "concat of subsets": lambda draw: concat(draw, subsets(draw)),
    "cache": cached,
    "pickled": pickled,
    **MIXES,
}
# No other op takes these but a map.
OUTERMOST = {"sample": sample, "map of a sample": lambda draw: map_(draw, draw.case("sample"))}

BATCHINGS = (
    None,
    None,
    Buckets("tokens", window_steps=3),
    TokenBudget("tokens", 2 * LONGEST, window=16),
    Packed("tokens", LONGEST + 8, window=16, companions=()),
    Packed("tokens", 17, method="concat", window=16, companions=()),
)


class Segment(NamedTuple):
    record: int
    start: int
    size: int


def checked_segment(case, batch, place, tokens, start=0):
    number = int(batch.index[place])
    record = case.records[number]
    found = {name: batch[name][place].tolist() for name in batch if name != "tokens"} | {"tokens": tokens}
    end = None if batch.segment_ids is None else start + len(tokens)
    assert found == record.values | {"tokens": record.values["tokens"][start:end]}
    assert record.source is None or batch.source[place] == record.source
    return Segment(number, start, len(tokens))


def checked_row(case, batch, row):
    """Its segments, of which there is one unless it is packed."""
    tokens = batch["tokens"][row]
    assert not tokens[batch.lengths["tokens"][row] :].any()
    if batch.segment_ids is None:
        return (checked_segment(case, batch, row, tokens[: batch.lengths["tokens"][row]].tolist()),)
    ids, starts = batch.segment_ids[row], batch.segment_offsets[row].tolist()
    return tuple(
        checked_segment(case, batch, (row, slot), tokens[ids == slot + 1].tolist(), starts[slot])
        for slot in np.flatnonzero(batch.index[row] >= 0)
    )


def checked_step(case, batching, batches):
    """The ranks' batches as `Model` has a step. A unit, which is what ranks are dealt, is some segments."""

    def units(batch):
        rows = [(checked_row(case, batch, n), real, n < batch.carried) for n, real in enumerate(batch.mask)]
        if isinstance(batching, TokenBudget):
            return [(sum((row[0] for row in rows), ()), *rows[0][1:])]
        return rows

    (epoch,) = {batch.epoch for batch in batches}
    return epoch, [unit for turn in zip(*map(units, batches), strict=True) for unit in turn]


def assert_is_an_epoch(case, units):
    """Each source gives its quota, in whole records, and repeats none before it has given them all."""
    segments, quotas = list(itertools.chain(*units)), case.quotas
    times = Counter(segment.record for segment in segments if segment.start == 0)
    if case.times:
        assert [times[number] for number in range(len(case.records))] == case.times
    else:
        assert Counter(case.records[number].path for number in times.elements()) == quotas
    for path in () if case.times else quotas:
        counts = [times[number] for number, record in enumerate(case.records) if record.path == path]
        assert max(counts) - min(counts) <= 1
    tokens = sum(len(case.records[number].values["tokens"]) for number in times.elements())
    assert sum(segment.size for segment in segments) == tokens


class Job:
    """The loaders of all the ranks, and the model of what they should deliver."""

    def __init__(self, draw, case, options, order_of, global_size):
        self.case, self.batching, world_size = case, options["batching"], draw.randint(1, 3)
        is_budget = isinstance(self.batching, TokenBudget)
        size = 1 if is_budget else global_size // world_size
        self.model = Model(order_of, options["last_batch"], size, world_size)
        how = draw.choice([{"executor": "inline"}, {"executor": "threads", "workers": draw.randint(1, 3)}])
        self.ranks = Loader(case.data, 4 if is_budget else size, **options, **how).split(world_size)
        if draw.random() < 0.3:
            self.ranks = [pickle.loads(pickle.dumps(rank)) for rank in self.ranks]

    def loop(self, limit=None):
        batches = [list(itertools.islice(rank, limit)) for rank in self.ranks]
        return self.comparable(
            [checked_step(self.case, self.batching, step) for step in zip(*batches, strict=True)]
        )

    def comparable(self, steps):
        """With lanes, filler comes from each lane's end, which the model doesn't know."""
        if self.ranks[0].lanes == 1:
            return steps
        return [(epoch, [unit if unit[1] else None for unit in units]) for epoch, units in steps]

    def assert_runs_an_epoch(self):
        assert {len(rank) for rank in self.ranks} == {len(self.model.steps_left())}
        found, expected = self.loop(), self.comparable(self.model.loop())
        if isinstance(self.batching, Buckets):  # which regroups the records
            assert len(found) == len(expected)
            assert all_units(found) == all_units(expected)
        else:
            assert found == expected
        return found

    def close(self):
        for rank in self.ranks:
            rank.close()


def all_units(steps):
    return Counter((epoch, unit) for epoch, step in steps for unit in step)


def check(draw, case, options, closing):
    is_buckets = isinstance(options["batching"], Buckets)

    @functools.cache
    def order_of(epoch):
        plain = options | {"last_batch": "pad"} | ({"batching": None} if is_buckets else {})
        loader = Loader(case.data, 4, workers=0, **plain)
        loader.set_epoch(epoch)
        steps = [checked_step(case, plain["batching"], [batch])[1] for batch in loader]
        units = [unit for step in steps for unit, is_real, _ in step if is_real]
        assert_is_an_epoch(case, units)
        if not (options["shuffle"] or plain["batching"] or case.mixing or case.times or options.get("lanes")):
            assert [segment.record for (segment,) in units] == list(range(len(case.records)))
        return units

    def new_job(global_size):
        closing.callback((job := Job(draw, case, options, order_of, global_size)).close)
        return job

    first = new_job(global_size := draw.choice((6, 12)))
    epochs = [first.assert_runs_an_epoch() for _ in range(EPOCHS)]
    assert len(case.data) == len(case.records)

    # Back to the start, to stop part of the way through.
    for each in (*first.ranks, first.model):
        each.set_epoch(0)
    for _ in range(epoch := draw.randrange(EPOCHS)):
        first.assert_runs_an_epoch()
    if taken := draw.randint(0, len(epochs[epoch])):
        assert first.loop(taken) == epochs[epoch][:taken]
        first.model.loop(taken)
    state, *others = [rank.state_dict() for rank in first.ranks]
    assert all(other == state for other in others)

    # At another global size Buckets sorts again, which the model doesn't.
    second = new_job(global_size if is_buckets else draw.choice((6, 12)))
    second.model.load(first.model.save())
    for rank in second.ranks:
        rank.load_state_dict(state)
    while second.model.place.epoch < EPOCHS:
        number, expected = second.model.place.epoch, second.comparable(second.model.loop())
        assert second.loop() == (epochs[number][taken * (number == epoch) :] if is_buckets else expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("composed")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", OPS | OUTERMOST)
def test_ranks_deliver_and_resume_any_composition_as_a_list_would(op, seed, folder):
    draw = Draw(f"{op} {seed}", folder)
    case = draw.case(op)
    options = {
        "batching": draw.choice(BATCHINGS),
        "last_batch": draw.choice(("pad", "discard", "roll_over")),
        "shuffle": draw.random() < 0.7,
        "shuffle_window": draw.choice((None, 5, 24)),
        "seed": draw.randrange(100),
        "lanes": draw.choice((None, None, 2, 6)),
    }
    print(case.recipe, options)  # shown if it fails
    with ExitStack() as closing:
        check(draw, case, options, closing)
