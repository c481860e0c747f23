"""Tells a stalled worker from a busy one, by its pulses."""

from dataclasses import dataclass

from workers.health import Pulse

# A worker may stand still for a tenth of its trainers' timeout, which leaves time to try others.
_SHARE_OF_TIMEOUT = 0.1
_LEAST_PATIENCE = 5.0


@dataclass
class Vitals:
    """One process's. The three times are seconds that were counted while the watcher itself was running."""

    pulse: Pulse
    silent: float = 0.0
    still: float = 0.0  # in a call, and using no CPU
    in_call: float = 0.0

    def hear(self, pulse: Pulse) -> None:
        before, now = self.pulse.activity, pulse.activity
        if before is None or now is None or pulse.calls_finished != self.pulse.calls_finished:
            self.still = self.in_call = 0.0
        elif now.cpu_seconds != before.cpu_seconds:
            self.still = 0.0
        self.pulse, self.silent = pulse, 0.0

    def wait(self, seconds: float) -> None:
        self.silent += seconds
        self.still += seconds
        self.in_call += seconds

    def stall(self, timeout: float) -> str | None:
        """What is wrong, if the worker should be replaced."""
        patience, activity = max(_SHARE_OF_TIMEOUT * timeout, _LEAST_PATIENCE), self.pulse.activity
        if self.silent > patience:
            return f"gave no sign of life for {self.silent:.0f} s (frozen or cut off){self._doing()}"
        # Measured up to the last pulse: nothing is known of the time since.
        if activity and self.still - self.silent > patience:
            return f"made no progress for {self.still:.0f} s{self._doing()}"
        # A scan may take any time. A read that outlasts every trainer's wait is of use to none.
        if activity and activity.method == "read" and self.in_call - self.silent > max(timeout, patience):
            return f"was still at work after {self.in_call:.0f} s{self._doing()}"
        return None

    def _doing(self) -> str:
        activity = self.pulse.activity
        if activity is None:
            return f", last heard from after {self.pulse.calls_finished:,} calls"
        return f", in a call to {activity.method}" + (f", on {activity.path}" if activity.path else "")
