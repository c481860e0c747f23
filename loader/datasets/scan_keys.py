"""The keys that a scan's values are cached under."""

from typing import NamedTuple

from workers.functions.outline import outline_of
from workers.ops.base import Op, digest_of
from workers.ops.lineage import field_terms, has_unversioned_code
from workers.ops.map import Map


class Keys(NamedTuple):
    """Both are None if the values come through a function with no version.

    `former` is the key of earlier releases if it differs. It knew a map only by its name and version.
    """

    current: str | None
    former: str | None


def cache_keys(op: Op) -> Keys:
    if has_unversioned_code(read := op.for_workers(None)):
        return Keys(None, None)
    key = digest_of(ascii(_terms(read)))
    maps = (each for each in read.walk() if isinstance(each, Map))
    functions = [(outline_of(each.code.snapshot().function), each.probed_shapes) for each in maps]
    return Keys(digest_of(ascii((key, functions))), key) if functions else Keys(key, None)


def _terms(op: Op) -> object:
    return op.cache_terms(), list(map(field_terms, op.schema.fields)), list(map(_terms, op.children))
