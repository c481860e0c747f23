"""What a state holds of its data: the fingerprint, and short digests that say how other data differs."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from workers.formats.recordio import INSIGHTFACE
from workers.ops.base import Op
from workers.ops.files import files_in
from workers.ops.leaf import Leaf
from workers.ops.subset import Subset
from workers.orders.subset_layout import SubsetLayout


class DataDigest(NamedTuple):
    """`shards` is of the layout, which the order depends on if it has a window, and the fingerprint omits."""

    fingerprint: str
    files: str = ""  # empty, as are the rest, in the states of earlier releases
    file_order: str = ""
    subsets: str = ""
    weights: str = ""
    shards: str = ""

    def __str__(self) -> str:
        return " ".join(self).strip()

    @classmethod
    def parsed(cls, text: object) -> "DataDigest":
        return cls(*str(text).split(" ", len(cls._fields) - 1))

    def difference(self, saved: "DataDigest") -> str:
        """For one with another fingerprint."""
        if not saved.files:
            return "other bytes, another order of files, another subset or other weights"
        causes = {
            "files": "other files or arrays, or other bytes in them",
            "file_order": "the same files, but another order of files",
            "subsets": "the same files, but another subset of their records",
            "weights": "the same records, but other weights or another until= in their mix",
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
    terms = sorted(set(files)), dict.fromkeys(files), subsets, tree.mixture.quotas if tree.mixture else []
    return DataDigest._make([tree.fingerprint, *map(_short, terms), shards.hexdigest()])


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
