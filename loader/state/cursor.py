"""Where a loader stands, and how loops, resets and restores move it. docs/epochs.md has the rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from loader.plans.planner import Position, StepCounter
from workers.common.errors import StateError
from workers.common.terminal import warn

# Making the planner fixes the rank and may index the files, so it is asked for only when needed.
GetPlanner: TypeAlias = Callable[[], StepCounter]


class Standing(NamedTuple):
    position: Position
    restored: bool = False  # so the next loop continues from here
    finished: Position | None = None  # a restored last batch, whose epoch set_epoch may still name


@dataclass(eq=False)
class Loop:
    """One started iterator, and what a peek would go back to."""

    before: Standing
    follows_peek: bool
    delivered: int = 0
    ended: bool = False
    is_left: bool = False
    has_skipped: bool = False


class Cursor:
    def __init__(self) -> None:
        self._standing = Standing(Position(0))
        self._loop: Loop | None = None

    @property
    def position(self) -> Position:
        return self._standing.position

    @property
    def has_moved(self) -> bool:
        """Whether anything but a peek has happened."""
        peek = self._peek()
        return (peek.before if peek else self._standing) != Standing(Position(0))

    @property
    def position_to_save(self) -> Position:
        return self._standing.finished or self.position

    @property
    def next_loop_epoch(self) -> int:
        position, restored, _ = peek.before if (peek := self._peek()) else self._standing
        return position.epoch + (position.consumed > 0 and not restored)

    def begin_loop(self, planner: StepCounter) -> Loop:
        peek = self._peek()
        if peek:
            self.leave_loop(peek)
            self._standing = peek.before
        before = self._standing
        if not before.restored:
            self.reset(lambda: planner)
        self._standing = Standing(self.position)
        self._loop = Loop(before, follows_peek=peek is not None)
        return self._loop

    def check_current(self, loop: Loop) -> None:
        if loop is not self._loop:
            raise StateError(
                "This iterator is out of date: since it began, the loader has started another loop or had "
                "reset, hard_reset, set_epoch or load_state_dict called. Start a new loop; two loops at "
                "once need two loaders."
            )

    def deliver(self, loop: Loop, after: Position) -> None:
        self._standing = Standing(after)
        loop.delivered += 1

    def finish_epoch(self, planner: StepCounter) -> None:
        self._standing = Standing(planner.next_epoch(self.position))

    def leave_loop(self, loop: Loop) -> None:
        loop.is_left = True
        if loop is self._peek() and loop.follows_peek:
            loop.follows_peek = False
            warn(
                "next(iter(loader)) gave the same batch twice: a loop left after one batch is undone. To go "
                "on through the data, keep one iterator: batches = loader.forever(), then next(batches).",
                stacklevel=3,
            )

    def reset(self, get_planner: GetPlanner, keep_carry: bool = True) -> None:
        position = self.position
        if position.consumed:
            planner = get_planner()
            is_over = planner.steps_left(position) == 0
            position = planner.next_epoch(position) if is_over else Position(position.epoch + 1)
        self._move(Standing(position if keep_carry else Position(position.epoch)))

    def set_epoch(self, epoch: int, get_planner: GetPlanner) -> None:
        def runs_on_to_epoch(position: Position) -> bool:
            return epoch == position.epoch + 1 and get_planner().steps_left(position) == 0

        peek = self._peek()
        standing = peek.before if peek and not runs_on_to_epoch(self.position) else self._standing
        position = standing.position
        if standing.finished and epoch == standing.finished.epoch:
            self._move(Standing(standing.finished, restored=True))
        elif epoch == position.epoch:
            self._move(Standing(position if standing.restored else position.rewound(), True))
        elif runs_on_to_epoch(position):
            self._move(Standing(get_planner().next_epoch(position)))
        else:
            self._move(Standing(self._start_of(epoch, position, get_planner)))

    def skip(self, steps: int, planner: StepCounter) -> None:
        """A loop that is running goes on from there, and else the next one does."""
        if (peek := self._peek()) and peek.is_left:
            self._move(peek.before)
        if self._loop:
            self._loop.has_skipped = True
        if steps or not self._standing.finished:
            position = planner.advanced(self.position, steps)
            self._standing = _resumed(position, planner.next_epoch(position))

    def start_at(self, position: Position) -> None:
        self._move(Standing(position))

    def restore(self, position: Position, next_epoch: Position) -> None:
        """`next_epoch` is where to go on from if `position` is an epoch's last batch."""
        self._move(_resumed(position, next_epoch))

    def _start_of(self, epoch: int, position: Position, get_planner: GetPlanner) -> Position:
        """For an epoch that doesn't follow on from the position."""
        return Position(epoch)

    def _move(self, standing: Standing) -> None:
        self._standing = standing
        self._loop = None

    def _peek(self) -> Loop | None:
        loop = self._loop
        return loop if loop and loop.delivered == 1 and not (loop.ended or loop.has_skipped) else None


class StreamCursor(Cursor):
    """A reset never takes a stream back, nor passes over any of its rows."""

    def reset(self, get_planner: GetPlanner, keep_carry: bool = True) -> None:
        position = self.position
        self._move(Standing(get_planner().next_epoch(position) if position.consumed else position))

    def _start_of(self, epoch: int, position: Position, get_planner: GetPlanner) -> Position:
        planner = get_planner()
        is_endless = planner.next_epoch(position) == position
        goes_on = epoch == position.epoch + 1 or is_endless
        return planner.next_epoch(position) if goes_on else planner.start_of(epoch)


def _resumed(position: Position, next_epoch: Position) -> Standing:
    return Standing(next_epoch, finished=position) if position.ended else Standing(position, True)
