"""What a state holds of its data: the fingerprint, and short digests that say how other data differs."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from workers.formats.recordio import INSIGHTFACE
from workers.ops.base import Op
from workers.ops.files import files_in
from workers.ops.leaf import Leaf
from workers.ops.sample import Sample
from workers.ops.subset import Subset
from workers.orders.subset_layout import SubsetLayout

_MOST_NAMED = 100


class DataDigest(NamedTuple):
    """`shards` is of the layout, which the order depends on if it has a window, and the fingerprint omits."""

    fingerprint: str
    files: str = ""  # empty, as are the rest, in the states of earlier releases
    file_order: str = ""
    subsets: str = ""
    weights: str = ""
    shards: str = ""
    bad_files: str = ""  # the names of those that were left out

    def __str__(self) -> str:
        return " ".join(self).strip()

    @classmethod
    def parsed(cls, text: object) -> "DataDigest":
        return cls(*str(text).split(" ", len(cls._fields) - 1))

    def difference(self, saved: "DataDigest") -> str:
        """For one with another fingerprint."""
        if not saved.files:
            return "other bytes, another order of files, another subset or other weights"
        if saved.bad_files != self.bad_files:
            left_out = (f"files left out as bad: {saved.bad_files or 'none'}", self.bad_files or "none")
            return "{} then, and {} now".format(*left_out)
        causes = {
            "files": "other files or arrays, other bytes in them, or another version of a from_indexable",
            "file_order": "the same files, but another order of files",
            "subsets": "the same files, but another subset of their records",
            "weights": "the same records, but other weights, or other options in their mix or sample",
        }
        found = (cause for name, cause in causes.items() if getattr(self, name) != getattr(saved, name))
        return next(found, "the same files, but put together in another way")


def data_digest(tree: Op) -> DataDigest:
    """For a counted tree."""
    ops = list(_distinct(tree, set()))
    files = [key for op in ops if isinstance(op, Leaf) for key, _ in op.files()]
    subsets = [op.cache_terms() for op in ops if isinstance(op, Subset)]
    layouts = [source.layout for source in tree.mixture.sources] if tree.mixture else [tree.layout]
    lines = (each.line for each in layouts if isinstance(each, SubsetLayout) and each.line is not None)
    shards = hashlib.blake2b(digest_size=4)
    for array in (*(layout.bounds for layout in layouts), *lines):
        shards.update(np.ascontiguousarray(array, "<i8").data)
    weights = (
        tree.mixture.quotas if tree.mixture else [op.weights_digest for op in ops if isinstance(op, Sample)]
    )
    terms = sorted(set(files)), dict.fromkeys(files), subsets, weights
    return DataDigest._make([tree.fingerprint, *map(_short, terms), shards.hexdigest(), _bad_files(tree)])


def _bad_files(tree: Op) -> str:
    """By name alone, since the files may move."""
    names = [ascii(posixpath.basename(path)) for files in files_in(tree) for path in files.bad_files]
    others = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {others:,} more" if others > 0 else "")


def advice_for(tree: Op) -> str:
    """On a state with more records than the tree has."""
    if any(files.catalog.container == INSIGHTFACE.name for files in files_in(tree)):
        return " If it counted all the records of an InsightFace file, give format='recordio'."
    return ""


def _distinct(op: Op, seen: set[Op]) -> Iterator[Op]:
    if op not in seen:
        seen.add(op)
        yield op
        for child in op.children:
            yield from _distinct(child, seen)


def _short(terms: Iterable[object]) -> str:
    return hashlib.blake2b(ascii(list(terms)).encode(), digest_size=4).hexdigest()
