"""Every kind of planner and order, on records whose tokens tell their number, for tests that hold for all."""

import functools
from dataclasses import dataclass

import numpy as np

from loader import Buckets, Dataset, Field, Loader, Packed, TokenBudget

MOST_BUDGET_ROWS = 3


def tokens_of(number):
    return [100 * number + place for place in range(1, 1 + (number * 5 + 3) % 9)]


@functools.cache
def sequences(count, first=0):
    ids = np.arange(first, first + count)
    tokens = [np.array(tokens_of(i), np.int64) for i in ids] if count else np.zeros((0, 1), np.int64)
    return Dataset.from_arrays(
        {"id": ids, "tokens": tokens}, fields={"id": "id", "tokens": Field(shape=(None,))}
    )


@functools.cache
def mixture(count, until):
    if count < 2:
        return sequences(count)
    small = count // 3 + 1
    return Dataset.mix([sequences(small), sequences(count - small or 1, small)], [3, 2], until=until)


@dataclass(frozen=True)
class Kind:
    batching: object = None
    until: str | None = None

    def loader(self, count, batch_size, **options):
        data = mixture(count, self.until) if self.until else sequences(count)
        rows = MOST_BUDGET_ROWS if isinstance(self.batching, TokenBudget) else batch_size
        return Loader(data, rows, batching=self.batching, **{"workers": 0} | options)

    def units_per_rank(self, batch_size):
        return 1 if isinstance(self.batching, TokenBudget) else batch_size

    def units(self, batch):
        """Each as its rows, and each row as its (record, first token, tokens), once they are checked."""
        if isinstance(self.batching, Packed):
            return [(packed_row(batch, row),) for row in range(len(batch.mask))]
        assert batch["id"].tolist() == batch.index.tolist()
        rows = []
        for record, tokens, length in zip(
            batch.index.tolist(), batch["tokens"], batch.lengths["tokens"], strict=True
        ):
            assert tokens.tolist() == tokens_of(record) + [0] * (len(tokens) - length)
            rows.append(((record, 0, int(length)),))
        return [tuple(rows)] if isinstance(self.batching, TokenBudget) else [(row,) for row in rows]


def packed_row(batch, row):
    segments, tokens = [], []
    for slot in np.flatnonzero(batch.index[row] >= 0):
        record, start = int(batch.index[row, slot]), int(batch.segment_offsets[row, slot])
        size = int((batch.segment_ids[row] == slot + 1).sum())
        assert batch["id"][row, slot] == record
        segments.append((record, start, size))
        tokens += tokens_of(record)[start : start + size]
    assert batch["tokens"][row].tolist() == tokens + [0] * (batch["tokens"].shape[1] - len(tokens))
    assert batch.lengths["tokens"][row] == len(tokens)
    return tuple(segments)


KINDS = {
    "plain": Kind(),
    "buckets": Kind(Buckets("tokens", window_steps=4)),
    "budget": Kind(TokenBudget("tokens", 12, window=9)),
    "best fit": Kind(Packed("tokens", 10, window=9)),
    "concat": Kind(Packed("tokens", 5, method="concat", window=4)),
    "mix": Kind(until="first_exhausted"),
    "mix in buckets": Kind(Buckets("tokens", [2, 5, 8], window_steps=3), until="all_exhausted"),
    "packed mix": Kind(Packed("tokens", 5, method="concat", window=4), until="all_exhausted"),
}
