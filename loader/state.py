"""A loader's saved state: its position, and enough to refuse one that belongs elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loader.plan import LastBatch, Position
from workers.arguments import is_integer
from workers.errors import StateError

VERSION = 2


@dataclass(frozen=True)
class Identity:
    """What must be the same for a position to mean the same records."""

    records: int
    data: str
    shuffle: bool
    seed: int
    last_batch: LastBatch
    shuffle_window: int


def save(identity: Identity, position: Position) -> dict[str, Any]:
    return {"version": VERSION, **vars(identity), **position._asdict()}


def load(identity: Identity, state: object, is_window_chosen: bool) -> tuple[Position, int]:
    """The position, and the window to go on with. One that the user chose must be the saved one."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise _not_a_state(f"it is a {type(state).__name__} with no 'version'")
    state = _migrated(state)
    if state["version"] != VERSION:
        raise StateError(
            f"The state has version {state['version']!r}, and this release reads up to version {VERSION}. "
            "Upgrade shardloader to the release that saved it, or a later one."
        )
    if missing := [key for key in save(identity, Position(0)) if key not in state]:
        raise _not_a_state(f"it lacks {', '.join(map(repr, missing))}")
    _check_identity(identity, state, is_window_chosen)
    window = state["shuffle_window"] if identity.shuffle else identity.shuffle_window
    if not is_integer(window) or not min(identity.records, 1) <= window <= identity.records:
        raise _not_a_state("its shuffle_window is no number of records")

    *counts, ended = (state[key] for key in Position._fields)
    if not all(is_integer(count) and 0 <= count < 2**62 for count in counts) or ended not in (True, False):
        raise _not_a_state("its position is not made of whole numbers")
    epoch, carry, consumed = map(int, counts)
    most_carry = epoch * identity.records if identity.last_batch == "roll_over" else 0
    may_pass_end = ended and identity.last_batch == "pad"
    if carry > most_carry or (consumed > carry + identity.records and not may_pass_end):
        raise _not_a_state("its position is outside the data")
    return Position(epoch, carry, consumed, bool(ended)), int(window)


def _migrated(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state["version"] == 1:  # whose shuffle always mixed all the records
        return {**state, "version": 2, "shuffle_window": state.get("records")}
    return state


def _check_identity(identity: Identity, state: Mapping[str, Any], is_window_chosen: bool) -> None:
    if (state["records"], state["data"]) != (identity.records, identity.data):
        difference = (
            "as many records, but other bytes or another order of files"
            if state["records"] == identity.records
            else f"{state['records']} records, not {identity.records}"
        )
        raise StateError(
            f"The state was saved on other data: {difference}. Give the same files in the same order (they "
            "may have moved), or leave the state out and call set_epoch. If it counted all the records of an "
            "InsightFace file, and not just the pictures, give format='recordio'."
        )
    for name in (
        "shuffle",
        "seed",
        "last_batch",
        *["shuffle_window"] * (is_window_chosen and identity.shuffle),
    ):
        if state[name] != getattr(identity, name):
            raise StateError(
                f"The state was saved with {name}={state[name]!r}, but this loader has "
                f"{name}={getattr(identity, name)!r}. Use the saved value, or leave the state out and call "
                "set_epoch."
            )


def _not_a_state(reason: str) -> StateError:
    return StateError(f"This is not a loader's state: {reason}. Pass what state_dict() returned, unchanged.")
