"""Finds the records that would get the same random draws as an earlier occurrence of themselves.

Draws are keyed by what they are for and by the record's number at the op that makes them. So in
`zip(a=d, b=d)`, `concat(d, d)` or `d.select([7, 7])`, both occurrences of a record would be augmented alike.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.columns.column import Array, Numbers, compacted, located, offsets_of
from workers.columns.random import Rows, hashed, mixed
from workers.ops.base import Op
from workers.ops.leaf import Leaf


class Repeats(NamedTuple):
    """`numbers` are 0 for a first occurrence, and tell the later ones apart. One number may stand for all.

    `within` is the fingerprint of the op in which they recur.
    """

    numbers: Array
    within: str

    def applied(self, rows: Rows) -> Rows:
        return rows.repeated(self.numbers[rows.records] if self.numbers.ndim else self.numbers, self.within)


def repeats_in(records: Numbers, op: Op) -> Repeats | None:
    """For an op that has these records of its child."""
    if (records[1:] > records[:-1]).all() or not any(each.draws() for each in op.walk()):
        return None
    order = np.argsort(records, kind="stable")
    numbers, ordered = np.empty_like(order), records[order]
    numbers[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return Repeats(compacted(numbers), op.fingerprint) if numbers.any() else None


def repeats_among(op: Op) -> list[Repeats | None]:
    """For each child, those of its records that an earlier child has too."""
    children = op.children
    sources = [_sources_of_draws(child) for child in children]
    users, firsts = Counter(source for each in sources for source in each), dict[object, int]()
    found: dict[int, Array] = {}
    compared = []
    for number, (child, own) in enumerate(zip(children, sources, strict=True)):
        if any(users[source] > 1 for source in own):
            if firsts.setdefault((child.fingerprint, own), number) < number:  # which spares comparing records
                found[number] = np.array(number)
            else:
                compared.append(number)
    if len(compared) > 1:
        for number, is_later in zip(compared, _seen_earlier([children[n] for n in compared]), strict=True):
            if is_later.any():
                found[number] = compacted(is_later * number)
    return [Repeats(found[n], op.fingerprint) if n in found else None for n in range(len(children))]


def share_draws(ops: Sequence[Op]) -> bool:
    """Whether two of them draw for the same purpose on the same file."""
    sources = [source for op in ops for source in _sources_of_draws(op)]
    return len(set(sources)) < len(sources)


def _sources_of_draws(op: Op) -> frozenset[tuple[str, str]]:
    """Each purpose that it draws for, with each file beneath that."""
    return frozenset(
        (purpose, key)
        for each in (op.walk() if op.count else ())
        for purpose in each.draws()
        for leaf in each.walk()
        if isinstance(leaf, Leaf)
        for key, _ in leaf.files()
    )


def _seen_earlier(ops: Sequence[Op]) -> list[Array]:
    """For each record of each op, whether one of its draws is also one of an earlier op's."""
    bounds = offsets_of(np.array([op.count for op in ops]))
    pairs = [
        (first + rows, draws)
        for op, first in zip(ops, bounds, strict=False)
        for rows, draws in _draws(op, np.arange(op.count))
    ]
    places, draws = map(np.concatenate, zip(*pairs, strict=True))
    owners, (_, firsts, kinds) = located(bounds, places), np.unique(draws, True, True)
    is_later = np.zeros(bounds[-1], bool)
    is_later[places[owners > owners[firsts][kinds]]] = True
    return np.split(is_later, bounds[1:-1])


def _draws(op: Op, records: Numbers) -> Iterator[tuple[Numbers, NDArray[np.uint64]]]:
    """Rows of `records`, with numbers that are equal where the same stored record gets the same draws."""
    for purpose in op.draws():
        numbered = mixed(hashed(purpose) + records.astype(np.uint64))
        yield np.arange(len(records)), mixed(numbered + _stored(op, records))
    for child, rows, own in op.child_records(records):
        yield from ((rows[some], draws) for some, draws in _draws(child, own))


def _stored(op: Op, records: Numbers) -> NDArray[np.uint64]:
    """A digest of the stored records that each is made of."""
    digests = np.zeros(len(records), np.uint64)
    if isinstance(op, Leaf) and len(records):
        keys, counts = zip(*op.files(), strict=True)
        files = located(firsts := offsets_of(np.array(counts)), records)
        within = (records - firsts[files]).astype(np.uint64)
        return mixed(np.concatenate(list(map(hashed, keys)))[files] + within)
    for child, rows, own in op.child_records(records):
        digests[rows] += _stored(child, own)
    return digests
