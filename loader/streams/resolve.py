"""Finds the schemas of a stream's sources and ops, from a sample of each source's first records."""

import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loader.datasets.resolve import index_outcomes, resolve, resolver_for
from loader.executors.base import Executor
from loader.state.checkpoint import brief
from loader.state.sources import paths_of
from loader.streams.chains import Chain, chains_of, phases_of
from loader.streams.sources import Source, Sources
from workers import ops
from workers.columns.buffers import fresh
from workers.columns.column import Column, Numbers, located, offsets_of
from workers.common.errors import ConfigError, DataError, UnreadableError
from workers.common.threads import in_threads
from workers.indexing.catalogs import catalog_of
from workers.io.files import open_file, threads_for
from workers.io.stores.base import Url
from workers.ops.base import Op
from workers.ops.blocks import Finish
from workers.ops.concat import schema_of_all
from workers.ops.filter import Test
from workers.ops.given import Given, over
from workers.ops.steps import Packable
from workers.ops.stream import is_read_by_file
from workers.orders.packing import cut_rows
from workers.protocol.blocks import ORIGINS, Block, origins_column, origins_in, rows_taken
from workers.protocol.catalog import FileSummary
from workers.protocol.messages import Request, Result
from workers.protocol.results import join
from workers.schema.packed import packed_columns

# Schemas, and so the sizes of blocks, depend on these.
_SAMPLED_RECORDS = (32, 1024)  # the second if a filter leaves none of the first
_LEAST_RECORDS, _MOST_FILES = 100, 8  # in the files that are sampled

_SAMPLE_CAPACITY = 1 << 20
_RESHAPING = (ops.Filter, ops.FlatMap, ops.Pack)

_RESOLVED: weakref.WeakKeyDictionary[Op, Sources] = weakref.WeakKeyDictionary()


def resolve_stream(tree: Op, executor: Executor) -> Sources:
    if tree not in _RESOLVED:
        sources = [_source(chain, executor) for chain in chains_of(tree)]
        schema = schema_of_all([(f"source {each.name!r}", each.schema) for each in sources])
        _RESOLVED[tree] = Sources(sources, phases_of(tree), Given(schema=schema))
    return _RESOLVED[tree]


def _source(chain: Chain, executor: Executor) -> Source:
    below, above, block_size = chain.below, chain.above, chain.stream.block_size if chain.stream else None
    if chain.stream and is_read_by_file(below):
        assert isinstance(below, ops.Files)
        listed = below.indexed.files if below.indexed and below.indexed.files[0].listed_in else ()
        found = [file.size for file in listed] or in_threads(_size_of, below.paths, threads_for(below.paths))
        stored = _sampled(below, sizes := np.array(found, np.int64), listed, executor)
        source = Source(
            chain.name, chain.number, stored, below.paths, sizes, block_size, stored.schema, listed=listed
        )
    else:
        while above and not isinstance(above[0], _RESHAPING):
            below, above = replace(above[0], children=(below,)), above[1:]
        if not (stored := resolve(below, executor)).count:
            raise ConfigError(f"Source {chain.name!r} of the stream, {below}, is empty. Leave it out.")
        source = Source(chain.name, chain.number, stored, paths_of(stored), None, block_size, stored.schema)
    return _with_ops(
        replace(source, ops_text=brief(", ".join(filter(None, map(_text, above)))) or ""), above, executor
    )


def _text(op: Op) -> str:
    """What a state holds of an op. It never changes."""
    if isinstance(op, ops.Pack):
        return f"pack({op.name!r}, {op.length}, method={op.method!r})"
    kind = {ops.Filter: "filter", ops.FlatMap: "flat_map", ops.Map: "map"}.get(type(op))
    version = getattr(op, "version", None)
    return f"{kind}(version={version!r})" if version else kind if kind and kind != "map" else ""


def _size_of(path: str) -> int:
    if isinstance(path, Url) and path.size is not None:
        return path.size
    if not isinstance(path, Url) and os.path.isfile(path):
        return os.path.getsize(path)
    with open_file(path) as file:
        return file.stamp.size


def _sampled(files: ops.Files, sizes: Numbers, listed: Sequence[FileSummary], executor: Executor) -> Op:
    """The first file, or a few if they are small. One that is bad raises when a lane comes to it."""
    errors, found = list[DataError](), list[FileSummary]()
    for number in np.flatnonzero(sizes).tolist():
        own = slice(number, number + 1)
        (outcome,) = listed[own] or index_outcomes(files.paths[own], files.opening, executor)
        if isinstance(outcome, UnreadableError):
            raise outcome
        if isinstance(outcome, DataError):
            errors.append(outcome)
        elif outcome.count:
            found.append(outcome)
        if sum(file.count for file in found) >= _LEAST_RECORDS or max(len(found), len(errors)) == _MOST_FILES:
            break
    if not found:
        raise errors[0] if errors else ConfigError(f"The stream of {files} has no records. Check the path.")
    catalog = catalog_of(tuple(found), files.opening)
    return resolve(replace(files, paths=tuple(file.path for file in found), indexed=catalog), executor)


def _with_ops(source: Source, above: Sequence[Op], executor: Executor) -> Source:
    """Each is resolved as it would be above a small dataset, which is what those before it give."""
    paths = {} if source.file_sizes is None else dict(enumerate(paths_of(source.stored)))
    blank = Given(counted_source=source.stored.for_workers(None) if source.file_sizes is None else None)
    samples, finish = (
        [_first_records(source, count, executor) for count in _SAMPLED_RECORDS[:1] if above],
        None,
    )
    for number, op in enumerate(above):
        if source.pack:
            given = finish or replace(
                blank, schema=source.schema, columns=_packed(samples[-1], source.pack), paths=paths
            )
            finish = replace(op, children=(given,)).described(resolver_for(executor))
            source = replace(source, schema=finish.schema)
            continue
        given = replace(blank, schema=source.schema, columns=samples[-1], paths=paths)
        step, pack = _step(replace(op, children=(given,)), executor)
        schema = pack.schema if pack else source.schema if isinstance(op, ops.Filter) else step.schema
        source = replace(source, schema=schema, steps=(*source.steps, over(step, {}, {})), pack=pack)
        if any(not isinstance(each, ops.Pack) for each in above[number + 1 :]):
            samples.append(_sample_after(source, samples, paths, executor))
    return replace(source, finish=finish and Finish(children=(over(finish, {}, {}),)).described())


def _step(op: Op, executor: Executor) -> tuple[Op, ops.Pack | None]:
    if isinstance(op, ops.Filter):
        return op.test(resolver_for(executor)), None
    if not isinstance(op, ops.Pack):
        return op.described(resolver_for(executor)), None
    pack = over(op.described(), {}, {})
    assert isinstance(pack, ops.Pack)
    return Packable(children=op.children, pack=pack).described(), pack


def _first_records(source: Source, count: int, executor: Executor) -> dict[str, Column]:
    stored = source.stored
    records = stored.layout.records_at(np.arange(min(count, stored.count)))
    result = resolver_for(executor).read(stored, records)
    good = np.delete(np.arange(result.rows), list(result.skipped))
    if error := result.error or (not len(good) and result.skipped[0]):
        raise error
    counts = [file.count for file in stored.catalog.files] if isinstance(stored, ops.Files) else []
    starts = offsets_of(counts if source.file_sizes is not None else [])
    files = located(starts, records[good])
    origins = origins_column(np.arange(len(good)), files, records[good] - starts[files])
    return rows_taken([result.columns], good, fresh) | {ORIGINS: origins}


def _sample_after(
    source: Source, samples: list[dict[str, Column]], paths: dict[int, str], executor: Executor
) -> dict[str, Column]:
    """What its last step gives. If that is a filter which keeps none, what the filter was given."""

    def through(first_step: int, columns: dict[str, Column]) -> Result:
        tree = source.blocks(source.steps[first_step:], 1)
        request = Request(
            np.arange(1), given=Result(columns, len(columns[ORIGINS])), block=Block(paths=paths)
        )
        result = join(executor.submit(tree, request, _SAMPLE_CAPACITY).result(threading.Event()), fresh)
        if result.error:
            raise result.error
        return result

    if not (result := through(-1, samples[-1])).rows:
        result = through(0, _first_records(source, _SAMPLED_RECORDS[1], executor))
    if not result.rows and (result.dropped or not isinstance(source.steps[-1], Test)):
        problem = ConfigError(
            f"The first records of source {source.name!r} give nothing. Check its functions."
        )
        raise result.dropped[0].error if result.dropped else problem
    return _renumbered(result.columns) if result.rows else samples[-1]


def _renumbered(columns: dict[str, Column]) -> dict[str, Column]:
    """A copy of the first rows, keyed from 0 as an op's probe asks for them."""
    columns = rows_taken([columns], np.arange(min(len(columns[ORIGINS]), _SAMPLED_RECORDS[0])), fresh)
    origins = origins_in(columns)
    origins[:, 0] = np.arange(len(origins))
    return columns


def _packed(columns: dict[str, Column], pack: ops.Pack) -> dict[str, Column]:
    """Some rows of the sample's."""
    rows = cut_rows(columns[pack.name].lengths(pack.specs[0].shape, 0), pack.length)
    rows = rows.taken(np.arange(min(rows.rows, _SAMPLED_RECORDS[0])))
    origins = rows_taken([{ORIGINS: columns[ORIGINS]}], rows.reads[rows.bounds[:-1]], fresh)
    return _renumbered(packed_columns(columns, pack.specs, rows, pack.length, fresh) | origins)
