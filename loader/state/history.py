"""What a state holds of a named mix or a stream: its sources, and every change to their weights and files."""

import fnmatch
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from loader.state.checkpoint import not_a_state
from workers.common.errors import ConfigError, StateError
from workers.orders.schedule import Phase, phase_at

_ALLOW = "To go on with the changes, give load_state_dict allow_changes=True."


class SourceState(NamedTuple):
    """`data` and `ops` identify its records. `sizes`, such as its window, are fixed when it is first used."""

    data: str
    ops: str
    sizes: tuple[int, ...]


class Exclusion(NamedTuple):
    """From the global row `first` on, a source's files with these numbers are left out."""

    first: int
    source: str
    files: tuple[int, ...]


@dataclass(frozen=True)
class History:
    """`declared` are the phases that the dataset has, and `phases` those that the rows follow.

    `sources` has those that were dropped too, so that they can come back. A stream has no `epoch_size`.
    """

    sources: Mapping[str, SourceState]
    declared: Sequence[Phase]
    phases: Sequence[Phase]
    epoch_size: int | None = None
    exclusions: Sequence[Exclusion] = ()

    @property
    def text(self) -> str:
        """One value, since PyTorch's distributed checkpoint makes a key of each item in a dict."""
        return json.dumps(vars(self), sort_keys=True, separators=(",", ":"))

    @classmethod
    def parsed(cls, text: Any) -> Self:
        try:
            saved = json.loads(text)
            declared, phases = (list(map(_phase, saved[key])) for key in ("declared", "phases"))
            sources = {
                name: SourceState(a, b, tuple(map(_size, c))) for name, (a, b, c) in saved["sources"].items()
            }
            exclusions = [Exclusion(int(a), b, tuple(map(int, c))) for a, b, c in saved["exclusions"]]
            if (
                declared[0].first
                or phases[0].first
                or not all(p.weights.keys() <= sources.keys() for p in declared)
            ):
                raise ValueError
            return cls(
                sources, declared, phases, saved["epoch_size"] and _size(saved["epoch_size"]), exclusions
            )
        except (ValueError, TypeError, KeyError, IndexError, AttributeError):
            raise not_a_state("its mix is not as it was saved") from None

    def continued(self, ours: "History", row: int, allows_changes: bool) -> "History":
        """For a loader whose dataset alone has `ours`, and which goes on from this global row."""
        if (self.epoch_size is None) != (ours.epoch_size is None):
            kinds = ("a stream", "a counted mix")[:: 1 if self.epoch_size is None else -1]
            raise StateError(
                "The state was saved on {}, and this is {}. A mix is a stream if any of its sources is one. "
                "Keep it of one kind, calling stream on a source if need be.".format(*kinds)
            )
        for name in sorted(self.sources.keys() & ours.sources.keys()):
            _check_source(name, self.sources[name], ours.sources[name])
        if not (differences := _differences(self.declared, ours.declared)):
            return self
        if not allows_changes:
            raise StateError(f"The state was saved on another mix: {'; '.join(differences)}. {_ALLOW}")
        phases = [
            *(phase for phase in self.phases if phase.first < row),
            Phase(row, phase_at(ours.declared, row).weights),
            *(phase for phase in ours.declared if phase.first > row),
        ]
        return replace(self, sources={**ours.sources, **self.sources}, declared=ours.declared, phases=phases)

    def excluding(self, given: Any, paths: Mapping[str, Sequence[str]], row: int) -> "History":
        """`given` are paths or patterns, and `paths` has each source's files."""
        patterns = [given] if isinstance(given, str | os.PathLike) else given
        if not isinstance(patterns, Iterable):
            raise ConfigError(f"exclude is {given!r:.80}. Give a path or a pattern, or a list of them.")
        named = {path for pattern in patterns for path in _matches(pattern, paths)}
        exclusions = list(self.exclusions)
        for source, own in paths.items():
            before = {number for each in exclusions if each.source == source for number in each.files}
            numbers = tuple(n for n, path in enumerate(own) if path in named and n not in before)
            if numbers and len(numbers) + len(before) == len(own):
                raise ConfigError(f"exclude names every file of source {source!r}. Drop the source instead.")
            exclusions += [Exclusion(row, source, numbers)] * bool(numbers)
        return replace(self, exclusions=exclusions)


def _size(given: Any) -> int:
    if not 0 < int(given) < 2**62:
        raise ValueError
    return int(given)


def _phase(saved: Any) -> Phase:
    phase = Phase(int(saved[0]), {name: float(weight) for name, weight in saved[1].items()})
    if min(phase.shares.values()) <= 0:
        raise ValueError
    return phase


def _check_source(name: str, saved: SourceState, ours: SourceState) -> None:
    if saved.data != ours.data:
        raise StateError(
            f"The state was saved when source {name!r} had other files or records. Give it those again (they "
            "may have moved), and name any bad files in exclude=. Or give it a new name in a mix, so that it "
            "starts from its beginning."
        )
    if saved.ops != ours.ops or len(saved.sizes) != len(ours.sizes):
        raise StateError(
            f"The state was saved when source {name!r} had {saved.ops or 'no ops'}, and now it has "
            f"{ours.ops or 'none'}. Undo that, or give it a new name in a mix, so that it starts afresh."
        )


def _differences(saved: Sequence[Phase], ours: Sequence[Phase]) -> list[str]:
    then, now = saved[0].weights.keys(), ours[0].weights.keys()
    found = [f"source {name!r} is new" for name in sorted(now - then)]
    found += [f"source {name!r} is gone" for name in sorted(then - now)]
    for row in sorted({phase.first for phase in (*saved, *ours)}):
        before, after = phase_at(saved, row), phase_at(ours, row)
        if before.shares != after.shares:
            return [
                *found,
                f"from row {row:,} the weights were {dict(before.weights)}, and are {dict(after.weights)}",
            ]
    return found


def _matches(pattern: Any, paths: Mapping[str, Sequence[str]]) -> list[str]:
    text = os.fspath(pattern) if isinstance(pattern, str | os.PathLike) else repr(pattern)
    whole = text if "://" in text else os.path.abspath(os.path.expanduser(text))
    every = [path for own in paths.values() for path in own]
    if found := [path for path in every if path in (text, whole)] or fnmatch.filter(every, whole):
        return found
    example = f", as in {str(every[0])!r}" if every else ""
    raise ConfigError(
        f"exclude has {text!r}, which is none of the dataset's files. Give a whole path{example}."
    )
