"""Which worker should get a call now, if any."""

import time
from collections import Counter, defaultdict

from loader.executors.calls import Attempt, Call
from loader.executors.handles import Peer, Roster

_MOST_OUTSTANDING = 3  # per worker, so that one loader can't bury the others' calls
_OWNER_START_SECONDS = 15.0


class Router:
    """Made for one round of sending. An attempt older than `patience` is overdue, and its worker stuck."""

    def __init__(self, roster: Roster, attempts: list[Attempt], patience: float) -> None:
        self._roster = roster
        self._patience = patience
        self._now = time.monotonic()
        self._loads = Counter(attempt.peer for attempt in attempts)
        self._stuck = {a.peer for a in attempts if a.is_overtaken or a.seconds > patience + a.call.allowance}
        self._attempts: dict[Call, list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            self._attempts[attempt.call].append(attempt)

    def choose(self, call: Call) -> Peer | None:
        """The choice is counted as made."""
        if self._now < call.not_before:
            return None
        sound = [peer for peer in self._roster.ready(call.needs_catalog) if peer not in self._stuck]
        sound = [peer for peer in sound if peer not in call.unreadable_on] or sound
        sound = [peer for peer in sound if call.is_held or peer.form.rests_until <= self._now] or sound
        peers = self._for_another_try(call, sound) if call in self._attempts else self._for_first(call, sound)
        chosen = min(peers, key=lambda p: (self._loads[p], not self._roster.is_near(p)), default=None)
        if chosen:
            self._loads[chosen] += 1
        return chosen

    def _for_first(self, call: Call, sound: list[Peer]) -> list[Peer]:
        if (owner := call.owner) and (owner in sound or self._is_starting(owner, call)):
            sound = [peer for peer in sound if peer is owner]
        elif owner and call.is_held:  # every rank turns to the same stand-in
            sound = sorted(sound, key=lambda peer: (peer.number < owner.number, peer.number))[:1]
        return [peer for peer in sound if self._loads[peer] < _MOST_OUTSTANDING]

    def _is_starting(self, peer: Peer, call: Call) -> bool:
        is_unready = peer not in self._roster.ready(call.needs_catalog)
        is_expected = peer in self._roster.peers and is_unready and not peer.trouble
        return is_expected and self._now < peer.silent_since + _OWNER_START_SECONDS

    def _for_another_try(self, call: Call, sound: list[Peer]) -> list[Peer]:
        """Only idle workers, so that it delays no first try."""
        attempts = self._attempts[call]
        # Each further try waits twice as long, so that a call that hangs doesn't soon take every worker.
        waited = (attempts[-1].seconds - call.allowance) / 2 ** (len(attempts) - 1)
        return [
            peer
            for peer in sound
            if not self._loads[peer]
            and (
                waited > self._patience
                or (call.rows and not call.is_held and peer.form.outpaces(waited, call.rows))
            )
        ]
