"""A loader's saved state: its position, and enough to refuse one that belongs elsewhere."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loader.plans.planner import LastBatch, Planner, Position, Sorting
from loader.state.data_digest import DataDigest
from workers.common.arguments import is_integer
from workers.common.errors import StateError
from workers.orders.lanes import MOST_LANES

VERSION = 6
_UNNAMED_VERSION, _ONE_LANE_VERSION = 5, 4  # which are still written where they suffice

_LONGEST_TEXT = 120
_MOST_NUMBERS = 512  # in a sorting
_STREAM_POSITION = ("epoch", "first_row", "consumed", "steps")
_SORTINGS = ("sorting", "carried_sorting")


@dataclass(frozen=True)
class Identity:
    """What must be the same for a position to mean the same records."""

    records: int
    data: DataDigest
    shuffle: bool
    seed: int
    last_batch: LastBatch
    shuffle_window: int
    batching: str | None
    map_versions: str | None
    lanes: int = 1


def brief(text: str | None) -> str | None:
    """Short enough for a state, and as good for telling two apart."""
    if not text or len(text := text.encode("ascii", "backslashreplace").decode()) <= _LONGEST_TEXT:
        return text or None
    return f"{text[: _LONGEST_TEXT // 2]}... {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def save(identity: Identity, position: Position, lengths: str | None) -> dict[str, Any]:
    """`lengths` is the digest of those that the position depends on."""
    state = {"version": _UNNAMED_VERSION, **vars(identity), **position_keys(position, lengths)}
    # Values share keys, since PyTorch's distributed checkpoint can't load a state that has gained keys.
    state["data"] = str(identity.data)
    if (lanes := state.pop("lanes")) > 1:
        state["shuffle_window"] = [identity.shuffle_window, lanes]
    else:
        state["version"] = _ONE_LANE_VERSION
    return state


def position_keys(position: Position, lengths: str | None) -> dict[str, Any]:
    """The part of a state that changes from step to step."""
    keys = {"lengths": lengths if position.consumed or position.carry else None, **position._asdict()}
    del keys["steps"]  # which only a stream counts
    for key in _SORTINGS:
        if sorting := keys[key]:
            keys[key] = [sorting.start, sorting.size, *(number for cut in sorting.cuts for number in cut)]
    return keys


def position_in(state: Mapping[str, Any]) -> Position:
    (epoch, carry, consumed), ended = counts_in(state, ("epoch", "carry", "consumed")), state["ended"]
    if ended not in (True, False):
        raise not_a_state("its position is not made of whole numbers")
    sorting, carried_sorting = (_sorting(state[key]) for key in _SORTINGS)
    return Position(epoch, carry, consumed, bool(ended), sorting, carried_sorting)


def stream_keys(position: Position) -> dict[str, Any]:
    """As `position_keys`, for a stream."""
    numbers = position.epoch, position.carry, position.consumed, position.steps
    return dict(zip(_STREAM_POSITION, numbers, strict=True))


def stream_position_in(state: Mapping[str, Any], steps_per_epoch: int | None) -> Position:
    epoch, carry, consumed, steps = counts_in(state, _STREAM_POSITION)
    return Position(epoch, carry, consumed, steps >= (steps_per_epoch or math.inf), steps=steps)


def load(
    identity: Identity, state: object, chosen: Collection[str], advice: str
) -> tuple[Position, int, int, str | None]:
    """The position, the window and the lanes to go on with, and the lengths' digest.

    If the window or the lanes are among the `chosen`, they must be as saved.
    `advice` is for a state with more records.
    """
    state = checked(state, save(identity, Position(0), None), has_history=False)
    _check_data(identity, state, advice)
    state = _with_lanes(state)
    _check_settings(identity, state, chosen)
    lanes = state["lanes"]
    window = (
        state["shuffle_window"]
        if identity.shuffle or max(lanes, identity.lanes) > 1
        else identity.shuffle_window
    )
    if not is_integer(window) or not min(identity.records, 1) <= window <= identity.records:
        raise not_a_state("its shuffle_window is no number of records")
    shards = DataDigest.parsed(state["data"]).shards
    if identity.shuffle and window < identity.records and shards not in ("", identity.data.shards):
        raise StateError(
            "The state was saved on the same records, but in other shards, so its shuffle_window gave "
            "another order. That happens if one Dataset was used twice and two equal ones are now, or the "
            "reverse. Build the dataset as it was then, or leave the state out and call set_epoch."
        )
    return position_in(state), int(window), int(lanes), state["lengths"]


def only_state(states: Sequence[Any]) -> Any:
    """That of all the ranks, whose own differ only in their marks."""
    shared = [
        {**each, "marks": {}} if isinstance(each, Mapping) and "marks" in each else each for each in states
    ]
    if any(each != shared[0] for each in shared):
        raise StateError(
            "The states differ, so they aren't those of one step. Give the ranks' states of one step."
        )
    return shared[0]


def checked(state: object, keys: Iterable[str], has_history: bool) -> Mapping[str, Any]:
    """As the latest version has it. `has_history` if it is for a named mix or a stream."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise not_a_state(f"it is a {type(state).__name__} with no 'version'")
    state = _migrated(state)
    if state["version"] != VERSION:
        raise StateError(
            f"The state has version {state['version']!r}, and this release reads up to version {VERSION}. "
            "Upgrade shardloader to the release that saved it, or a later one."
        )
    if ("mix" in state) != has_history:
        kinds = ("a stream or a mix with names", "another kind of dataset")[:: -1 if has_history else 1]
        raise StateError(
            "The state was saved on {}, and this is {}. Give the dataset that it was saved on, or leave the "
            "state out and call set_epoch.".format(*kinds)
        )
    if missing := [key for key in keys if key not in state]:
        raise not_a_state(f"it lacks {', '.join(map(repr, missing))}")
    return state


def check_against_plan(position: Position, planner: Planner, saved: str | None, lengths: str | None) -> None:
    if saved != lengths:
        raise StateError(
            "The state was saved when the records had other lengths, or were padded to other widths, so its "
            "place means nothing now. Undo the change to the batching field's options or to its map, or "
            "leave the state out and call set_epoch."
        )
    if not planner.holds(position):
        raise not_a_state("its position is outside the data")


def counts_in(state: Mapping[str, Any], keys: Iterable[str]) -> list[int]:
    if not all(map(is_count, counts := [state.get(key) for key in keys])):
        raise not_a_state("its position is not made of whole numbers")
    return [int(each) for each in counts]  # type: ignore[arg-type]


def lanes_in(state: Mapping[str, Any]) -> int:
    saved = state.get("shuffle_window")
    lanes = saved[1] if isinstance(saved, list | tuple) and len(saved) == 2 else state.get("lanes", 1)
    if not is_integer(lanes) or not 1 <= lanes <= MOST_LANES:
        raise not_a_state("its lanes are no number")
    return int(lanes)


def _with_lanes(state: Mapping[str, Any]) -> Mapping[str, Any]:
    saved = state["shuffle_window"]
    window = saved[0] if isinstance(saved, list | tuple) and len(saved) == 2 else saved
    return {**state, "shuffle_window": window, "lanes": lanes_in(state)}


def is_count(value: object) -> bool:
    return is_integer(value) and 0 <= value < 2**62


def _sorting(saved: object) -> Sorting | None:
    if saved is None:
        return None
    if (
        isinstance(saved, list | tuple)
        and len(saved) in range(4, _MOST_NUMBERS, 2)
        and all(map(is_count, saved))
    ):
        start, size, *rest = map(int, saved)
        cuts = tuple(zip(rest[::2], rest[1::2], strict=True))
        if all(offset < size and stride for offset, stride in cuts):
            return Sorting(start, size, cuts)
    raise not_a_state("its sorting is not as it was saved")


def _migrated(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state["version"] == 1:  # whose shuffle always mixed all the records
        state = {**state, "version": 2, "shuffle_window": state.get("records")}
    if state["version"] == 2:
        state = {**state, "version": 3, **dict.fromkeys(("batching", "map_versions", "lengths", *_SORTINGS))}
    if state["version"] == 3:  # whose data is only the fingerprint
        state = {**state, "version": 4}
    if state["version"] == 4:  # which has one lane
        state = {**state, "version": 5}
    if state["version"] == 5:  # which has no history
        state = {**state, "version": 6}
    return state


def _check_data(identity: Identity, state: Mapping[str, Any], advice: str) -> None:
    saved, records = DataDigest.parsed(state["data"]), state["records"]
    differences = [f"{records} records, not {identity.records}"] * (records != identity.records)
    if saved.fingerprint != identity.data.fingerprint and (saved.files or not differences):
        differences.append(identity.data.difference(saved))
    if differences:
        has_more = is_count(records) and records > identity.records
        raise StateError(
            f"The state was saved on other data: {'; '.join(differences)}. Give the data that it was saved "
            f"on (the files may have moved), or leave the state out and call set_epoch.{advice * has_more}"
        )


def _check_settings(identity: Identity, state: Mapping[str, Any], chosen: Collection[str]) -> None:
    names = ["shuffle", "seed", "last_batch", "batching"]
    names += ["lanes"] * ("lanes" in chosen)
    # With lanes, records are packed within the window even if they aren't shuffled.
    names += ["shuffle_window"] * ("shuffle_window" in chosen and (identity.shuffle or state["lanes"] > 1))
    names += ["map_versions"] * (state["map_versions"] is not None)  # so that a map may be given its first
    check_alike(identity, state, names)


def check_alike(identity: Identity, state: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if state[name] != getattr(identity, name):
            values = state[name], getattr(identity, name)
            saved, ours = (v if isinstance(v, str) and name != "last_batch" else repr(v) for v in values)
            raise StateError(
                f"The state was saved with {name}={saved}, but this loader has {name}={ours}. Use the saved "
                "value, or leave the state out and call set_epoch."
            )


def not_a_state(reason: str) -> StateError:
    return StateError(f"This is not a loader's state: {reason}. Pass what state_dict() returned, unchanged.")
