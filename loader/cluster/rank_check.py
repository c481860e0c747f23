"""The trainers that use a service, and whether the ranks of each job agree.

Nothing says which of two ranks' loaders correspond, and a rank may be ahead of another. But ranks
start their loops in the same order. So two disagree when each uses settings that the other never has.
"""

import itertools
from dataclasses import dataclass, field

from loader.cluster.protocol import Heartbeat, LoaderReport, RankSettings
from workers.protocol.status import WorkerLocation

_HEARTBEAT_SECONDS = 1.0
_MOST_HEARTBEATS_PER_SECOND = 200
_HEARTBEATS_MISSED = 5

# A disagreement counts once both sides have been heard this long after it arose. Until then one of them
# may be about to catch up, or be left over from an earlier run of the job.
_SETTLING_SECONDS = 1.0


@dataclass
class Trainer:
    latest: Heartbeat
    heard_at: float
    changed_at: float
    is_in_doubt: bool = True
    conflicts: dict[RankSettings, str] = field(default_factory=dict)


class RankCheck:
    def __init__(self) -> None:
        self.trainers: dict[WorkerLocation, Trainer] = {}

    @property
    def interval(self) -> float:
        return max(_HEARTBEAT_SECONDS, len(self.trainers) / _MOST_HEARTBEATS_PER_SECOND)

    def hear(self, heartbeat: Heartbeat, now: float) -> Trainer:
        trainer = self.trainers.setdefault(heartbeat.trainer, Trainer(heartbeat, now, now))
        if heartbeat.known_settings != trainer.latest.known_settings:
            trainer.changed_at, trainer.is_in_doubt = now, True
        trainer.latest, trainer.heard_at = heartbeat, now
        if trainer.is_in_doubt:
            verdicts = [self._compare(trainer, other) for other in self.trainers.values()]
            trainer.is_in_doubt = not all(verdicts)
        return trainer

    def forget_absent(self, now: float) -> None:
        since = now - _HEARTBEATS_MISSED * self.interval
        self.trainers = {where: each for where, each in self.trainers.items() if each.heard_at > since}

    def _compare(self, one: Trainer, other: Trainer) -> bool:
        """Note any conflict on both. False if it is too early to tell."""
        unmatched = itertools.product(_unmatched(one, other), _unmatched(other, one))
        pairs = [(ours, theirs) for ours, theirs in unmatched if ours.job == theirs.job]
        if not pairs:
            return True
        if min(one.heard_at, other.heard_at) < max(one.changed_at, other.changed_at) + _SETTLING_SECONDS:
            return False
        ours, theirs = min(pairs, key=lambda pair: len(_differences(*pair)))
        sides = [_disagreement(one, ours, theirs), _disagreement(other, theirs, ours)]
        if (ours.rank or 0) > (theirs.rank or 0):
            sides.reverse()
        for trainer, report in ((one, ours), (other, theirs)):
            assert report.rank_settings
            trainer.conflicts[report.rank_settings] = (
                f"The ranks of job {ours.job!r} disagree, so records would be repeated or missed. "
                f"{' '.join(sides)} Give all ranks the same files and settings. If these are separate "
                "jobs, give each its own job=."
            )
        return True


def _unmatched(trainer: Trainer, other: Trainer) -> list[LoaderReport]:
    known = other.latest.known_settings
    return [each for each in trainer.latest.loaders if each.rank_settings and each.rank_settings not in known]


def _differences(ours: LoaderReport, theirs: LoaderReport) -> list[str]:
    assert ours.rank_settings and theirs.rank_settings
    return [
        f"the data of {ours.files} (fingerprint {value[:8]})" if name == "data" else f"{name}={value!r}"
        for name, value in ours.rank_settings._asdict().items()
        if value != getattr(theirs.rank_settings, name)
    ]


def _disagreement(trainer: Trainer, ours: LoaderReport, theirs: LoaderReport) -> str:
    return f"Rank {ours.rank} ({trainer.latest.trainer}) has {', '.join(_differences(ours, theirs))}."
