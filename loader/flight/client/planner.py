"""Counts an outside trainer's steps. The service does the planning, and mostly says enough with each step."""

from collections.abc import Callable
from typing import Any

from cachetools import LRUCache

from loader.plans.planner import Position

_PLACES_KEPT = 64


class RemotePlanner:
    """`ask` puts a question about a position to the service, and `position_in` reads a state's position."""

    def __init__(
        self,
        world_size: int,
        ask: Callable[..., dict[str, Any]],
        position_in: Callable[[dict[str, Any]], Position],
    ) -> None:
        self.world_size = world_size
        self._ask, self._position_in = ask, position_in
        self._places: LRUCache[Position, dict[str, Any]] = LRUCache(_PLACES_KEPT)

    def learn(self, place: dict[str, Any]) -> Position:
        position = self._position_in(place["state"])
        self._places[position] = known = {"done": place["done"], "left": place["left"]}
        if "next" in place:
            self._places[position] = known | {"next": self.learn(place["next"])}
        return position

    def steps_done(self, position: Position) -> int:
        return int(self._known(position, "done"))

    def steps_left(self, position: Position) -> int:
        return int(self._known(position, "left"))

    def next_epoch(self, position: Position) -> Position:
        following: Position = self._known(position, "next")
        return following

    def total_steps(self, epochs: int) -> int:
        return int(self._ask("total_steps", Position(0), number=epochs)["steps"])

    def start_of(self, epoch: int) -> Position:
        return self.learn(self._ask("start_of", Position(0), number=epoch))

    def advanced(self, position: Position, steps: int) -> Position:
        return self.learn(self._ask("advanced", position, number=steps))

    def leads_to(self, after: Position, position: Position) -> bool:
        """Whether the step that follows the first is known to be the one at the second."""
        known = self._places.get(after, {})
        return position == after or (known.get("left") == 0 and known.get("next") == position)

    def _known(self, position: Position, key: str) -> Any:
        if key not in self._places.get(position, ()):
            self._places[position] = self._places[self.learn(self._ask("place", position))]
        return self._places[position][key]
