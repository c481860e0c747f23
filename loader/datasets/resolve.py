"""The one step that reads what a tree of ops needs to know: indexes, subsets and schemas."""

import threading
import weakref
from contextlib import closing, suppress
from dataclasses import replace

from loader.datasets.scan import scan
from loader.executors.base import Executor, Outcomes
from loader.executors.inline import LOCAL_INDEXER, InlineExecutor, error_at
from workers import formats
from workers.columns.buffers import fresh
from workers.columns.column import Array, Numbers
from workers.common.errors import DataError, NoLengthError, UnreadableError
from workers.common.terminal import warn
from workers.common.threads import in_threads
from workers.indexing.catalogs import catalog_of
from workers.io.stores.base import Url
from workers.ops.base import NO_SCHEMA, Op, Resolver
from workers.ops.files import Files
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.protocol.messages import Request, Result
from workers.protocol.results import join
from workers.schema.schema import Schema

_LOOKS_AT_ONCE = 32
_PROBE_CAPACITY = 1 << 20

# Each op's most resolved copy, so that datasets made from one dataset share the work.
_RESOLVED: weakref.WeakKeyDictionary[Op, Op] = weakref.WeakKeyDictionary()
_INDEXED_HERE: weakref.WeakSet[Catalog] = weakref.WeakSet()


def resolve(tree: Op, executor: Executor | None = None, with_schema: bool = True) -> Op:
    """A copy with its count, layout and fingerprint, and its schema unless that isn't asked for.

    The executor, by default the calling thread, is used only for what has to be read, so often not at all.
    """
    if (op := _RESOLVED.get(tree)) is None:
        if tree.is_stream:
            raise NoLengthError(
                "A stream has no length, and its records have no numbers. Loop over it, or give its Loader "
                "steps_per_epoch=."
            )
        children = tuple(resolve(child, executor, tree.counts_by_schema) for child in tree.children)
        op = _RESOLVED[tree] = replace(tree, children=children).counted(_Resolver(executor))
    if with_schema and op.schema is NO_SCHEMA:
        pairs = zip(tree.children, op.children, strict=True)
        children = tuple(resolve(child, executor, op.needs_schema_of(counted)) for child, counted in pairs)
        op = _RESOLVED[tree] = replace(op, children=children).described(_Resolver(executor))
    return op


def resolver_for(executor: Executor) -> Resolver:
    return _Resolver(executor)


def as_resolved(tree: Op) -> Op:
    """As far as it has been, without reading anything."""
    return _RESOLVED.get(tree, tree)


def index_outcomes(paths: tuple[str, ...], opening: Opening, executor: Executor) -> Outcomes:
    """Each file's summary or error, from this machine's cache if it is there."""
    yield from _outcomes(paths, _cached_summaries(paths, opening), opening, executor)


class _Resolver:
    def __init__(self, executor: Executor | None) -> None:
        self._executor = executor or InlineExecutor()

    def index(self, paths: tuple[str, ...], opening: Opening, bad: dict[str, str] | None = None) -> Catalog:
        files, errors, known = list[FileSummary](), list[DataError](), _cached_summaries(paths, opening)
        with closing(_outcomes(paths, known, opening, self._executor)) as outcomes:
            for outcome in outcomes:
                if not isinstance(outcome, DataError):
                    files.append(outcome)
                # A failure that may pass would give the ranks different files.
                elif bad is None or isinstance(outcome, UnreadableError):
                    raise outcome
                else:
                    errors.append(outcome)
        if bad is not None:
            files, errors = _without_side_files(files, errors)
        if errors and bad is not None:
            if not files:
                raise errors[0]
            bad |= {str(error.path): str(error) for error in errors}
            warn(
                f"Left out {len(errors):,} of {len(paths):,} files, which can't be indexed. data.bad_files "
                f"lists them. The first is {errors[0]}",
                stacklevel=2,
            )
        catalog = catalog_of(tuple(files), opening)
        if known.keys() >= set(paths):
            _INDEXED_HERE.add(catalog)
        if notes := [file.note for file in files if file.note]:
            others = f" So it is with {len(notes) - 1:,} more." if len(notes) > 1 else ""
            warn(notes[0] + others, stacklevel=2)
        return catalog

    def describe(self, files: Op) -> Schema:
        """Here if that is cheap, which spares starting the workers."""
        assert isinstance(files, Files)
        is_cheap = files.catalog in _INDEXED_HERE and not files.catalog.is_cached
        schema = (InlineExecutor() if is_cheap else self._executor).describe(files)
        if schema.note:
            warn(schema.note, stacklevel=2)
        return schema

    def read(self, op: Op, records: Numbers) -> Result:
        pending = self._executor.submit(op, Request(records, skips_bad=True), _PROBE_CAPACITY)
        return join(pending.result(threading.Event()), fresh)

    def scan(self, op: Op, skips_bad: bool) -> Array:
        return scan(op, self._executor, skips_bad)

    def error_at(self, op: Op, record: int, field: str, problem: str) -> DataError:
        return error_at(op, record, field, problem)


def _without_side_files(
    files: list[FileSummary], errors: list[DataError]
) -> tuple[list[FileSummary], list[DataError]]:
    """Such as a CSV of labels among TFRecords."""
    others = [file for file in files if file.container not in formats.SIDE_FORMATS]
    if not any(file.count for file in others):
        return files, errors
    sides = (file for file in files if file.container in formats.SIDE_FORMATS)
    problem = "file among those of another format. Leave it out with a narrower pattern."
    return others, errors + [DataError(f"is a {file.container} {problem}", path=file.path) for file in sides]


def _cached_summaries(paths: tuple[str, ...], opening: Opening) -> dict[str, FileSummary | DataError]:
    def cached(path: str) -> FileSummary | None:
        with suppress(DataError):  # the executor will say, unless its workers see what this process can't
            return LOCAL_INDEXER.cached_summary(path, opening)
        return None

    is_slow = formats.is_of_folders(opening.container) or any(isinstance(path, Url) for path in paths)
    return {each.path: each for each in in_threads(cached, paths, _LOOKS_AT_ONCE if is_slow else 1) if each}


def _outcomes(
    paths: tuple[str, ...], known: dict[str, FileSummary | DataError], opening: Opening, executor: Executor
) -> Outcomes:
    found, unknown = dict(known), [path for path in dict.fromkeys(paths) if path not in known]
    with closing((executor if unknown else InlineExecutor()).index(unknown, opening)) as scanned:
        for path in paths:
            if path not in found:
                found[path] = next(scanned)
            yield found[path]
