"""How quickly a worker has been answering one loader, so that a straggler can be worked around."""

from dataclasses import dataclass

_LEAST_LATE_SECONDS = 0.05
_LATE_FACTOR = 3.0
_LONGEST_REST_SECONDS = 30.0
_MOST_LOSSES = 10


@dataclass
class Form:
    """`seconds` is how long its reads of about `rows` rows take to come back, queues included."""

    seconds: float | None = None
    rows: float = 1.0
    losses: int = 0  # in a row
    rests_until: float = 0.0

    def outpaces(self, waited: float, rows: int) -> bool:
        """Whether this worker would have answered long ago a read that another has had for `waited`."""
        if self.seconds is None:
            return False
        return waited > max(_LEAST_LATE_SECONDS, _LATE_FACTOR * self.seconds * max(1.0, rows / self.rows))

    def won(self, seconds: float, rows: int) -> None:
        if self.seconds is None:
            self.seconds, self.rows = seconds, max(rows, 1)
        self.seconds += (seconds - self.seconds) / 4
        self.rows += (max(rows, 1) - self.rows) / 4
        self.losses = 0

    def lost(self, seconds: float, now: float) -> None:
        """A worker that began later answered first. Once may be chance; after that it rests ever longer."""
        self.losses = min(self.losses + 1, _MOST_LOSSES)
        self.rests_until = now + min(seconds * (2**self.losses - 2), _LONGEST_REST_SECONDS)
