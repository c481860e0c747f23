"""What a named mix and a stream do alike with a counted source."""

import functools
from collections.abc import Callable, Sequence

from loader.state.checkpoint import brief
from loader.state.history import Exclusion, SourceState
from workers.columns.random import hashed
from workers.ops.base import Op
from workers.ops.files import are_from, files_in
from workers.ops.map import Map
from workers.orders.passes import Omission, Passes
from workers.orders.schedule import Schedule
from workers.orders.shuffle import default_window


def seed_of(seed: int, name: str) -> int:
    """A source's own, which doesn't depend on what the others are."""
    return int(hashed(f"source {seed} {name!a}")[0])


def paths_of(tree: Op) -> list[str]:
    """Exclusions go by places in this."""
    return [file.path for files in files_in(tree) for file in files.catalog.files]


def counted_state(tree: Op, window: int | None, lanes: int) -> SourceState:
    versions = [op.version for op in tree.walk() if isinstance(op, Map) and op.version]
    text = brief(f"maps of versions {versions}" if versions else "") or ""
    return SourceState(tree.fingerprint, text, (max(window or default_window(tree.layout, lanes), 1),))


def rows_before(schedule: Schedule, source: int, row: int, lane: int) -> int:
    """Those that a source has given in a lane, before a global row."""
    return schedule.counts(lane, schedule.turns_before(row, lane))[source]


def passes_of(
    tree: Op,
    shuffle: bool,
    seed: int,
    window: int,
    lanes: int,
    exclusions: Sequence[Exclusion] = (),
    first_row: Callable[[int, int], int] = lambda row, lane: 0,
) -> Passes:
    """`first_row` gives `rows_before` for the source."""
    paths = paths_of(tree) if exclusions else []
    tests = [functools.partial(are_from, tree, {paths[n] for n in each.files}) for each in exclusions]

    def omissions(lane: int) -> list[Omission]:
        return [
            Omission(first_row(each.first, lane), test) for each, test in zip(exclusions, tests, strict=True)
        ]

    return Passes(tree.order(shuffle, seed, window, lanes), lanes, omissions)
