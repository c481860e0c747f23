"""The session of a counted mix whose sources have names, so that a state can go on in another mix."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loader.datasets.resolve import as_resolved
from loader.plans.planner import PlainPlanner, Planner, Position
from loader.sessions.base import Changes
from loader.sessions.tree import TreeSession
from loader.state import checkpoint
from loader.state.data_digest import DataDigest
from loader.state.history import History
from loader.state.sources import counted_state, passes_of, paths_of, rows_before, seed_of
from workers.columns.column import Numbers
from workers.common.errors import ConfigError, StateError
from workers.ops.base import Op, Transform, digest_of
from workers.ops.mix import NamedMix
from workers.ops.subset import Subset
from workers.orders.named_mix import Member, NamedMixOrder
from workers.orders.schedule import Schedule
from workers.orders.shuffle import Ordering


def named_mix_in(tree: Op) -> NamedMix | None:
    """If the tree has just its records."""
    while isinstance(tree, Transform) and not isinstance(tree, Subset):
        tree = tree.child
    return tree if isinstance(tree, NamedMix) else None


@dataclass(frozen=True, eq=False)
class _Planner(PlainPlanner):
    """Filler repeats the last row, since earlier ones may be of sources or files that have gone."""

    @property
    def has_distant_filler(self) -> bool:
        return False

    def _draws(self, epoch: int, places: Numbers) -> tuple[Numbers, Numbers]:
        return super()._draws(epoch, np.minimum(places, self.order.size - 1))


class NamedMixSession(TreeSession):
    def identity(self, may_use_workers: bool = False) -> checkpoint.Identity:
        identity = super().identity(may_use_workers)
        return replace(identity, data=DataDigest(digest_of(self._history(identity.lanes).text)))

    def save(self, position: Position) -> dict[str, Any]:
        state = super().save(position)
        return state | {"version": checkpoint.VERSION, "mix": self._history(self.lanes).text}

    def load(self, states: Sequence[Any], changes: Changes) -> tuple[Position, Position]:
        state = checkpoint.checked(checkpoint.only_state(states), (), has_history=True)
        identity, settings, saved = (
            self.identity(may_use_workers=True),
            self.settings,
            History.parsed(state["mix"]),
        )
        place = checkpoint.counts_in(state, ("epoch", "carry", "consumed")) if saved.epoch_size else (0, 0, 0)
        size, lanes = saved.epoch_size or 0, checkpoint.lanes_in(state)
        row = place[0] * size + min(place[2] - place[1], size)
        history = saved.continued(self._declared(lanes), row, changes.are_allowed)
        history = history.excluding(changes.exclude, self._paths(), row)
        if history != saved and settings.batching:
            raise StateError(
                "A mix can't change under batching, which takes records out of their order. Pack each source "
                "with its pack(), or leave batching out."
            )
        # The history has told the data apart, and has each source's own window.
        rest = {key: each for key, each in state.items() if key != "mix"}
        rest |= {
            "records": identity.records,
            "map_versions": rest.get("map_versions") if history == saved else None,
        }
        if not settings.batching:
            rest["shuffle_window"] = [identity.shuffle_window, lanes]
        before, settings.restored_history = settings.restored_history, history.text
        self._planner = None
        try:
            positions = self._load(rest | {"data": str(self.identity().data)})
        except StateError:
            settings.restored_history, self._planner = before, None
            raise
        if before != history.text:
            self._drop_pipeline()
        return positions

    def _mix(self) -> NamedMix:
        mix = named_mix_in(as_resolved(self._tree))
        assert mix is not None
        return mix

    def _paths(self) -> dict[str, list[str]]:
        return {
            name: paths_of(child) for name, child in zip(self._mix().names, self._mix().children, strict=True)
        }

    def _declared(self, lanes: int) -> History:
        mix, window = self._mix(), self.settings.shuffle_window
        for name, child in zip(mix.names, mix.children, strict=True):
            if not child.count and any(phase.weights[name] for phase in mix.phases):
                raise ConfigError(f"Source {name!r} of the mix, {child}, is empty. Give it weight 0.")
        sources = {
            name: counted_state(child, window, lanes)
            for name, child in zip(mix.names, mix.children, strict=True)
        }
        return History(sources, mix.phases, mix.phases, sum(mix.mixture.quotas))

    def _history(self, lanes: int) -> History:
        restored = self.settings.restored_history
        return History.parsed(restored) if restored else self._declared(lanes)

    def _order(self, window: int, lanes: int) -> Ordering:
        mix, history, settings = self._mix(), self._history(lanes), self.settings
        schedule = Schedule(history.phases, mix.names, lanes, settings.seed * settings.shuffle)
        members = []
        for number, (name, child) in enumerate(zip(mix.names, mix.children, strict=True)):
            passes = passes_of(
                child,
                settings.shuffle,
                seed_of(settings.seed, name),
                history.sources[name].sizes[0],
                lanes,
                [each for each in history.exclusions if each.source == name],
                functools.partial(rows_before, schedule, number),
            )
            members.append(Member(passes, int(mix.bounds[number]), mix.mixture.first_stored[number]))
        return NamedMixOrder(schedule, members, history.epoch_size or 0, settings.shuffle, settings.seed)

    def _planner_for(self, window: int, lanes: int) -> Planner:
        planner = super()._planner_for(window, lanes)
        return _Planner(**vars(planner)) if type(planner) is PlainPlanner else planner
