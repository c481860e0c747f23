"""A position as a trainer is told of it: the keys of its state, and the steps on either side."""

from typing import Any

from loader.plans.planner import Planner, Position
from loader.sessions.tree import TreeSession
from loader.state import checkpoint


class Places:
    def __init__(self, session: TreeSession) -> None:
        self.planner: Planner = session.planner()
        self._is_stream = session.is_stream
        self.lengths = session.lengths_digest()

    def of(self, position: Position, with_next: bool = False) -> dict[str, Any]:
        """Where an epoch ends, it has the start of the next too, which spares the trainer a call."""
        place = self._alone(position)
        if with_next or not place["left"]:
            place["next"] = self._alone(self.planner.next_epoch(position))
        return place

    def _alone(self, position: Position) -> dict[str, Any]:
        keys = (
            checkpoint.stream_keys(position)
            if self._is_stream
            else checkpoint.position_keys(position, self.lengths)
        )
        return {
            "state": keys,
            "done": self.planner.steps_done(position),
            "left": self.planner.steps_left(position),
        }
